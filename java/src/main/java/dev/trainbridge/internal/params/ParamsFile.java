package dev.trainbridge.internal.params;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.Model;
import dev.trainbridge.internal.files.AtomicFile;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.ParameterList;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.io.StreamCorruptedException;
import java.io.UTFDataFormatException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.TreeMap;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** DJL's {@code NAME-0000.params} files. */
public final class ParamsFile {
    private static final int MAGIC = 0x444a4c40; // "DJL@"
    private static final int VERSION = 1;
    private static final int LONGEST_START = 1 << 17; // Those two, and a name.

    private ParamsFile() {}

    /** What comes before the block. The order and the type are those of its weights. */
    public record Header(
            String name,
            RecurrentOrder order,
            String type,
            List<String> inputNames,
            List<Shape> inputs,
            Map<String, String> properties) {
        private void writeTo(DataOutputStream out) throws IOException {
            out.writeInt(MAGIC);
            out.writeInt(VERSION);
            out.writeUTF(Provenance.marked(name, order));
            out.writeUTF(type);
            out.writeInt(inputs.size());
            for (int i = 0; i < inputs.size(); i++) {
                out.writeUTF(inputNames.get(i));
                Encoding.writeShape(out, inputs.get(i));
            }
            Map<String, String> sorted = new TreeMap<>(properties);
            out.writeInt(sorted.size());
            for (Map.Entry<String, String> property : sorted.entrySet()) {
                out.writeUTF(property.getKey());
                out.writeUTF(property.getValue());
            }
        }
    }

    /** A block's {@code saveParameters}, of either face. */
    public interface Body {
        void writeTo(DataOutputStream out) throws IOException;
    }

    public static Path path(Path folder, String name, int epoch) {
        return folder.resolve(String.format(Locale.ROOT, "%s-%04d.params", name, epoch));
    }

    /** Returns where to save: under the epoch that is given, or else after the folder's highest. */
    public static Path next(Path folder, String name, String epoch) throws IOException {
        int number = epoch == null ? lastEpoch(folder, name) + 1 : Integer.parseInt(epoch);
        return path(folder, name, number);
    }

    /** Returns the highest epoch that is stored under a name, or -1. */
    public static int lastEpoch(Path folder, String name) throws IOException {
        if (!Files.isDirectory(folder)) {
            return -1;
        }
        Pattern numbered = Pattern.compile(Pattern.quote(name) + "-(\\d{4,9})\\.params");
        try (Stream<Path> files = Files.list(folder)) {
            return files.map(file -> numbered.matcher(file.getFileName().toString()))
                    .filter(Matcher::matches)
                    .mapToInt(match -> Integer.parseInt(match.group(1)))
                    .max()
                    .orElse(-1);
        }
    }

    public static void write(Path file, String name, Model model) throws IOException {
        List<Shape> inputs = List.of(model.getBlock().getInputShapes());
        Header header =
                new Header(
                        name,
                        RecurrentOrder.PYTORCH,
                        model.getDataType().name(),
                        IntStream.range(0, inputs.size()).mapToObj(i -> "data" + i).toList(),
                        inputs,
                        model.getProperties());
        write(file, header, model.getBlock()::saveParameters);
    }

    /** Replaces the file in one move, so a failure leaves an earlier one whole. */
    public static void write(Path file, Header header, Body body) throws IOException {
        AtomicFile.write(
                file,
                sink -> {
                    DataOutputStream out = new DataOutputStream(sink);
                    header.writeTo(out);
                    body.writeTo(out);
                });
    }

    /** Loads everything or nothing, and closes the stream. The options may be null. */
    public static void read(InputStream source, String origin, Model model, Map<String, ?> options)
            throws IOException, MalformedModelException {
        ParameterList parameters = model.getBlock().getParameters();
        RecurrentOrder order;
        try (Loading in = new Loading(source)) {
            String name;
            try {
                name = readHeader(in, model);
                model.getBlock().loadParameters(model.getNDManager(), in);
                Encoding.require(in.read() < 0, "it goes on after the block's last parameter");
            } catch (EOFException e) {
                throw refusal(origin, "it ends before the block does", e);
            } catch (StreamCorruptedException
                    | UTFDataFormatException
                    | MalformedModelException
                    | RuntimeException e) {
                throw refusal(origin, e.getMessage(), e);
            }
            order = Provenance.orderOf(name, parameters.keys(), options);
            in.commit();
        } catch (Provenance.AmbiguousException e) {
            throw new MalformedModelException(origin + " cannot be loaded. " + e.getMessage(), e);
        }
        Map<String, Parameter> byName = parameters.toMap();
        order.rearrange(
                RecurrentOrder.PYTORCH, parameters.keys(), name -> byName.get(name).getArray());
    }

    /** Returns the name in a header, and leaves the stream, which must support marks, as it was. */
    public static String peekName(InputStream stream) throws IOException {
        stream.mark(LONGEST_START);
        String name = readName(new DataInputStream(stream));
        stream.reset();
        return name;
    }

    private static String readName(DataInputStream in) throws IOException {
        Encoding.require(in.readInt() == MAGIC, "it is not a parameter file of DJL's");
        int version = in.readInt();
        Encoding.require(version == VERSION, "it is of version " + version);
        return in.readUTF();
    }

    /** Returns the name. */
    private static String readHeader(Loading in, Model model) throws IOException {
        String name = readName(in);
        DataType type = Encoding.readType(in);
        Encoding.require(type.isFloating(), "its weights are " + type);
        Loading.whenSound(in, () -> model.setDataType(type));
        for (int i = Encoding.readCount(in, Short.MAX_VALUE, "inputs"); i > 0; i--) {
            in.readUTF();
            Encoding.readShape(in);
        }
        for (int i = Encoding.readCount(in, Short.MAX_VALUE, "properties"); i > 0; i--) {
            String key = in.readUTF();
            String value = in.readUTF();
            Loading.whenSound(in, () -> model.setProperty(key, value));
        }
        return name;
    }

    private static MalformedModelException refusal(String origin, String fault, Exception cause) {
        return new MalformedModelException(
                origin
                        + " cannot be loaded: "
                        + fault
                        + ". It is damaged, or was saved from another block. Build the same block,"
                        + " activations included, or restore the file.",
                cause);
    }
}
