package dev.trainbridge.djl;

import ai.djl.MalformedModelException;
import ai.djl.ndarray.NDManager;
import ai.djl.util.Utils;
import java.io.ByteArrayInputStream;
import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.stream.Stream;
import java.util.zip.ZipEntry;
import java.util.zip.ZipException;
import java.util.zip.ZipFile;

/** TorchScript files, which are found and read as by DJL's PyTorch engine. */
final class Scripts {
    private static final String ARCHIVE = "PK\3\4";
    private static final int SAVED_HEADER = Byte.BYTES + Long.BYTES;

    private Scripts() {}

    /** Returns the script that a path is or holds, or null. The prefix may be null. */
    static Path find(Path path, String prefix, String modelName) throws IOException {
        Stream<Path> candidates = Stream.of(path);
        if (Files.isDirectory(path)) {
            Path folder = Utils.getNestedModelDir(path);
            Stream<String> names =
                    prefix != null
                            ? Stream.of(prefix)
                            : Stream.of(modelName, String.valueOf(folder.getFileName()), "model");
            candidates = names.flatMap(name -> Stream.of(name, name + ".pt")).map(folder::resolve);
        }
        for (Path file : candidates.filter(Files::isRegularFile).toList()) {
            if (file.toString().endsWith(".pt") || isArchive(file)) {
                return file.toAbsolutePath();
            }
        }
        return null;
    }

    /**
     * DJL's PyTorch engine saves a script's block as a version, a length and the whole script.
     * Keeps that if it comes next in a .params file, and else reads nothing and returns null.
     */
    static Path keepSaved(DataInputStream params, NDManager manager) throws IOException {
        if (!params.markSupported()) {
            return null;
        }
        params.mark(SAVED_HEADER + ARCHIVE.length());
        byte[] start = params.readNBytes(SAVED_HEADER + ARCHIVE.length());
        params.reset();
        if (!new String(start, StandardCharsets.ISO_8859_1).startsWith(ARCHIVE, SAVED_HEADER)) {
            return null;
        }
        params.readByte();
        byte[] script = params.readNBytes(Math.toIntExact(params.readLong()));
        return keep(new ByteArrayInputStream(script), manager);
    }

    /** Copies a stream to a file that lasts as long as a manager, or returns null for no script. */
    static Path keep(InputStream stream, NDManager manager) throws IOException {
        Path folder = Files.createTempDirectory("trainbridge-script");
        Path file = folder.resolve("model.pt");
        folder.toFile().deleteOnExit();
        file.toFile().deleteOnExit();
        manager.attachInternal(NDManager.nextUid(), () -> Utils.deleteQuietly(folder));
        try (OutputStream copy = Files.newOutputStream(file)) {
            stream.transferTo(copy);
        }
        return isArchive(file) ? file : null;
    }

    /** Reads files that were saved with a script. One that is not there is empty, as in DJL. */
    static Map<String, String> extraFiles(Path script, String names)
            throws IOException, MalformedModelException {
        Map<String, String> texts = new HashMap<>();
        try (ZipFile archive = new ZipFile(script.toFile())) {
            String root = archive.entries().nextElement().getName().split("/")[0];
            for (String name : names.split(",")) {
                ZipEntry entry = archive.getEntry(root + "/extra/" + name);
                byte[] text =
                        entry == null ? new byte[0] : archive.getInputStream(entry).readAllBytes();
                texts.put(name, new String(text, StandardCharsets.UTF_8));
            }
        } catch (ZipException e) {
            throw new MalformedModelException(script + " is no TorchScript file.", e);
        }
        return texts;
    }

    private static boolean isArchive(Path file) throws IOException {
        try (InputStream start = Files.newInputStream(file)) {
            return new String(start.readNBytes(ARCHIVE.length()), StandardCharsets.US_ASCII)
                    .equals(ARCHIVE);
        }
    }
}
