package dev.trainbridge.internal.params;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.EOFException;
import java.io.IOException;
import java.io.StreamCorruptedException;
import java.nio.ByteOrder;
import java.util.List;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/** Shapes and arrays in DJL's byte format. Memory is taken only for bytes that have been read. */
public final class Encoding {
    private static final int ARRAY_VERSION = 3;
    private static final int MOST_AXES = 32;

    private Encoding() {}

    public static void writeShape(DataOutputStream out, Shape shape) throws IOException {
        out.writeInt(shape.dimension());
        for (long size : shape.getShape()) {
            out.writeLong(size);
        }
        out.writeInt(shape.dimension());
        out.writeChars("?".repeat(shape.dimension())); // No axis has a known layout.
    }

    public static Shape readShape(DataInputStream in) throws IOException {
        long[] sizes = new long[readCount(in, MOST_AXES, "axes")];
        for (int axis = 0; axis < sizes.length; axis++) {
            sizes[axis] = in.readLong();
            require(sizes[axis] >= -1, "an axis has the size " + sizes[axis]);
        }
        in.readFully(new byte[2 * readCount(in, MOST_AXES, "layout letters")]);
        return new Shape(sizes);
    }

    public static void writeArray(DataOutputStream out, NDArray array) throws IOException {
        out.writeUTF("NDAR");
        out.writeInt(ARRAY_VERSION);
        out.writeBoolean(array.getName() != null);
        if (array.getName() != null) {
            out.writeUTF(array.getName());
        }
        out.writeUTF("DENSE");
        out.writeUTF(array.getDataType().name());
        writeShape(out, array.getShape());
        out.write(ByteOrder.nativeOrder() == ByteOrder.BIG_ENDIAN ? '>' : '<');
        byte[] values = array.toByteArray();
        out.writeInt(values.length);
        out.write(values);
    }

    public static NDArray readArray(DataInputStream in, NDManager manager) throws IOException {
        require(in.readUTF().equals("NDAR"), "an array lacks its mark");
        int version = in.readInt();
        require(version >= 1 && version <= ARRAY_VERSION, "an array is of version " + version);
        if (version > 1 && in.readBoolean()) {
            in.readUTF();
        }
        in.readUTF(); // Sparse arrays are stored densely too.
        DataType type = readType(in);
        Shape shape = readShape(in);
        boolean big = version > 2 && in.readByte() == '>';
        int length = in.readInt();
        // In doubles, where a damaged size cannot wrap round to a plausible one.
        double needed =
                LongStream.of(shape.getShape())
                        .asDoubleStream()
                        .reduce(type.getNumOfBytes(), (a, b) -> b < 0 ? Double.NaN : a * b);
        require(length == needed, "an array of shape " + shape + " claims " + length + " bytes");
        byte[] values = in.readNBytes(length);
        if (values.length < length) {
            throw new EOFException();
        }
        if (big != (ByteOrder.nativeOrder() == ByteOrder.BIG_ENDIAN)) {
            reverseEach(values, type.getNumOfBytes());
        }
        HostArray array = HostArray.allocate(manager, shape, type);
        array.bytes().put(values);
        return array;
    }

    public static int readCount(DataInputStream in, int most, String things) throws IOException {
        int count = in.readInt();
        require(count >= 0 && count <= most, "it claims " + count + " " + things);
        return count;
    }

    public static void requireVersion(Object owner, int expected, int found) throws IOException {
        require(
                found == expected,
                "a "
                        + owner.getClass().getSimpleName()
                        + " of version "
                        + expected
                        + " was due where it has version "
                        + found);
    }

    static DataType readType(DataInputStream in) throws IOException {
        String name = in.readUTF();
        require(
                Stream.of(DataType.values()).anyMatch(type -> type.name().equals(name)),
                "it has an element type that is not one of " + List.of(DataType.values()));
        return DataType.valueOf(name);
    }

    static void require(boolean sound, String fault) throws StreamCorruptedException {
        if (!sound) {
            throw new StreamCorruptedException(fault);
        }
    }

    private static void reverseEach(byte[] values, int width) {
        for (int start = 0; start < values.length; start += width) {
            for (int low = start, high = start + width - 1; low < high; low++, high--) {
                byte kept = values[low];
                values[low] = values[high];
                values[high] = kept;
            }
        }
    }
}
