package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;

/** Reading host arrays into Java's values. */
public final class Values {
    private Values() {}

    /** Returns the bytes of an array that must have one of these types. */
    public static ByteBuffer bytesOf(NDArray array, DataType... types) {
        HostArray host = HostArray.of(array);
        if (!List.of(types).contains(array.getDataType())) {
            throw new IllegalStateException(
                    "The array holds "
                            + array.getDataType()
                            + ", not "
                            + types[0]
                            + ". Convert it first with toType(DataType."
                            + types[0].name()
                            + ", false).");
        }
        return host.bytes();
    }

    /** Returns all the elements, boxed. */
    public static Number[] numbers(NDArray array) {
        ByteBuffer bytes = HostArray.of(array).bytes();
        Number[] numbers = new Number[(int) array.size()];
        for (int i = 0; i < numbers.length; i++) {
            numbers[i] = next(bytes, array.getDataType());
        }
        return numbers;
    }

    /** Returns all the elements as floats, whatever their type. */
    public static float[] reals(NDArray array) {
        if (array.getDataType() == DataType.FLOAT32) {
            return array.toFloatArray();
        }
        IntToDoubleFunction element = reader(HostArray.of(array).bytes(), array.getDataType());
        float[] reals = new float[(int) array.size()];
        for (int i = 0; i < reals.length; i++) {
            reals[i] = (float) element.applyAsDouble(i);
        }
        return reals;
    }

    /** Returns all the elements as doubles, whatever their type. */
    public static double[] doubles(NDArray array) {
        double[] doubles = new double[(int) array.size()];
        Arrays.setAll(doubles, reader(HostArray.of(array).bytes(), array.getDataType()));
        return doubles;
    }

    /** Tells whether an array can be read without a trainer, or a recording's forward pass. */
    public static boolean areKnown(NDArray array) {
        Node node = HostArray.of(array).node();
        return HostArray.of(array).keeper() == null && (node.isOnHost() || node.isLoose());
    }

    /** Tells whether they are 0, 1, 2 and so on. */
    public static boolean arePositions(double[] values) {
        return IntStream.range(0, values.length).allMatch(i -> values[i] == i);
    }

    /** Returns the elements of a number, or of a node that is on the host. */
    static double[] of(Node node) {
        if (node.scalar != null) {
            return new double[] {node.scalar.doubleValue()};
        }
        ByteBuffer bytes = Buffers.view(node.payload().buffer(), (int) node.bytes());
        double[] doubles = new double[(int) node.shape.size()];
        Arrays.setAll(doubles, reader(bytes, node.type));
        return doubles;
    }

    /** Returns a function from a position to its element. */
    static IntToDoubleFunction reader(ByteBuffer bytes, DataType type) {
        return switch (type) {
            case FLOAT32 -> i -> bytes.getFloat(4 * i);
            case FLOAT64 -> i -> bytes.getDouble(8 * i);
            case INT32 -> i -> bytes.getInt(4 * i);
            case INT64 -> i -> bytes.getLong(8 * i);
            case UINT8 -> i -> Byte.toUnsignedInt(bytes.get(i));
            default -> bytes::get;
        };
    }

    /** Compares shapes and elements. Zeros of either sign are equal. */
    public static boolean areEqual(NDArray a, NDArray b) {
        return a.getShape().equals(b.getShape())
                && Arrays.equals(withPositiveZeros(a), withPositiveZeros(b));
    }

    private static Number[] withPositiveZeros(NDArray array) {
        Number[] numbers = numbers(array);
        for (int i = 0; i < numbers.length; i++) {
            if (numbers[i].equals(-0f)) {
                numbers[i] = 0f;
            } else if (numbers[i].equals(-0d)) {
                numbers[i] = 0d;
            }
        }
        return numbers;
    }

    /** Compares as NumPy's allclose does, without broadcasting. */
    public static boolean allClose(
            NDArray a, NDArray b, double relative, double absolute, boolean equalNan) {
        Number[] xs = numbers(a);
        Number[] ys = numbers(b);
        return a.getShape().equals(b.getShape())
                && IntStream.range(0, xs.length)
                        .allMatch(
                                i -> {
                                    double x = xs[i].doubleValue();
                                    double y = ys[i].doubleValue();
                                    double most = absolute + relative * Math.abs(y);
                                    return x == y
                                            || Double.isFinite(y) && Math.abs(x - y) <= most
                                            || equalNan && Double.isNaN(x) && Double.isNaN(y);
                                });
    }

    /** Returns the element at these indices, or with none the only element. */
    public static Number at(NDArray array, long... indices) {
        ByteBuffer bytes = HostArray.of(array).bytes();
        Shape shape = array.getShape();
        if (indices.length > shape.dimension() || shape.slice(indices.length).size() != 1) {
            throw new IllegalArgumentException(
                    "The indices "
                            + Arrays.toString(indices)
                            + " do not pick one element of "
                            + shape
                            + ". Give one index for each axis.");
        }
        long offset = 0;
        for (int axis = 0; axis < indices.length; axis++) {
            long size = shape.get(axis);
            offset =
                    offset * size
                            + Objects.checkIndex(
                                    indices[axis] < 0 ? indices[axis] + size : indices[axis], size);
        }
        return next(
                bytes.position((int) offset * array.getDataType().getNumOfBytes()),
                array.getDataType());
    }

    static Number next(ByteBuffer bytes, DataType type) {
        return switch (type) {
            case FLOAT32 -> Float.valueOf(bytes.getFloat());
            case FLOAT64 -> Double.valueOf(bytes.getDouble());
            case INT32 -> Integer.valueOf(bytes.getInt());
            case INT64 -> Long.valueOf(bytes.getLong());
            case UINT8 -> Integer.valueOf(Byte.toUnsignedInt(bytes.get()));
            default -> Byte.valueOf(bytes.get());
        };
    }

    /** Adds real values, in place, to an array that nothing else refers to yet. */
    static void addTo(HostArray sum, HostArray term) {
        ByteBuffer to = sum.bytes();
        sum.node().freeResidents();
        ByteBuffer from = term.bytes();
        for (int at = 0; at < to.limit(); at += sum.getDataType().getNumOfBytes()) {
            if (sum.getDataType() == DataType.FLOAT32) {
                to.putFloat(at, to.getFloat(at) + from.getFloat(at));
            } else {
                to.putDouble(at, to.getDouble(at) + from.getDouble(at));
            }
        }
    }
}
