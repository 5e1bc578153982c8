package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;

/**
 * The shapes and types of elementwise operations. Broadcasting is NumPy's, and promotion PyTorch's.
 */
public final class Elementwise {
    private static final List<DataType> BY_WIDTH =
            List.of(
                    DataType.BOOLEAN,
                    DataType.UINT8,
                    DataType.INT8,
                    DataType.INT32,
                    DataType.INT64,
                    DataType.FLOAT32,
                    DataType.FLOAT64);

    private static final long LARGEST_EXACT_DOUBLE = 1L << 53;

    private Elementwise() {}

    /** Applies an operation that keeps the type. */
    public static NDArray unary(String operation, NDArray x) {
        return Dispatch.apply(operation, x.getShape(), x.getDataType(), Map.of(), x);
    }

    /** Applies an operation on real numbers, which integers become first. */
    public static NDArray real(String operation, NDArray x) {
        return unary(operation, asReal(x));
    }

    /** Rounds reals. Integers are whole already, and would lose digits as reals. */
    public static NDArray rounded(NDArray x, UnaryOperator<NDArray> rounding) {
        return x.getDataType().isFloating() ? fused(() -> rounding.apply(x)) : x.duplicate();
    }

    /** Applies an operation on an array and an array or a number. Integers wrap round. */
    public static NDArray arithmetic(String operation, NDArray x, Object y) {
        DataType type = commonType(x, y);
        return binary(operation, x, y, type, type);
    }

    /** Does the same in a type that holds the number, where wrapping it would make no sense. */
    public static NDArray widening(String operation, NDArray x, Number n) {
        DataType type = typeHolding(x, n);
        return binary(operation, x, n, type, type);
    }

    /** Compares an array with an array or a number. */
    public static NDArray comparison(String operation, NDArray x, Object y) {
        boolean exact = y instanceof Double && x.getDataType().isInteger();
        return binary(
                operation, x, y, exact ? DataType.FLOAT64 : typeHolding(x, y), DataType.BOOLEAN);
    }

    /** Chooses between two arrays. */
    public static NDArray where(NDArray condition, NDArray a, NDArray b) {
        Shape shape =
                broadcast(
                        "where",
                        condition.getShape(),
                        broadcast("where", a.getShape(), b.getShape()));
        DataType type = commonType(a, b);
        return Dispatch.apply(
                "where",
                shape,
                type,
                Map.of(),
                cast(condition, DataType.BOOLEAN),
                cast(a, type),
                cast(b, type));
    }

    /** In training, zeroes elements at this rate and scales the others up. */
    public static NDArray dropout(NDArray input, float rate, boolean training) {
        if (dropoutRate(rate) == 0 || !training) {
            return input;
        }
        NDArray x = asReal(input);
        return fused(
                () ->
                        x.mul(
                                Dispatch.apply(
                                        "dropout_mask",
                                        x.getShape(),
                                        x.getDataType(),
                                        Map.of("rate", rate),
                                        x)));
    }

    /** Returns the rate, or throws if it is none. */
    public static float dropoutRate(float rate) {
        if (!(rate >= 0 && rate < 1)) {
            throw new IllegalArgumentException(
                    "The dropout rate is " + rate + ". Give one of at least 0 and below 1.");
        }
        return rate;
    }

    /** Returns a number as an array of x's type, or of a wider one if that cannot hold it. */
    public static NDArray scalarLike(NDArray x, Number n) {
        DataType type = typeHolding(x, n);
        return type == DataType.INT64
                ? x.getManager().create(n.longValue()) // A double cannot hold every long.
                : Creation.computed(x.getManager(), new Shape(), type, i -> n.doubleValue());
    }

    /** Applies several operations, of whose arrays only the result can be used afterwards. */
    public static NDArray fused(NDList inputs, Function<NDList, NDArray> steps) {
        return Dispatch.together(() -> new NDList(steps.apply(inputs))).head();
    }

    /** Applies several operations, of whose arrays only the result can be used afterwards. */
    public static NDArray fused(Supplier<NDArray> steps) {
        return Dispatch.together(() -> new NDList(steps.get())).head();
    }

    /** Converts an array, or returns it if it has the type. */
    public static NDArray cast(NDArray x, DataType type) {
        return x.getDataType() == type
                ? x
                : Dispatch.apply(
                        "cast", x.getShape(), type, Map.of("dtype", Bridge.typeName(type)), x);
    }

    /** Converts integers and truth values to FLOAT32. */
    public static NDArray asReal(NDArray x) {
        return x.getDataType().isFloating() ? x : cast(x, DataType.FLOAT32);
    }

    /** Returns the type of a result. A number widens only truth values, and integers to reals. */
    public static DataType commonType(NDArray x, Object y) {
        DataType type = x.getDataType();
        if (y instanceof NDArray other) {
            return wider(type, other.getDataType());
        }
        if (y instanceof Float || y instanceof Double) {
            return wider(type, DataType.FLOAT32);
        }
        return type.isBoolean() ? DataType.INT64 : type;
    }

    /** Tells whether a number is an integer outside the range of an array of integers. */
    static boolean isOutOfRange(NDArray x, Number n) {
        long value = n.longValue();
        return switch (commonType(x, n)) {
            case UINT8 -> value != (value & 0xff);
            case INT8 -> value != (byte) value;
            case INT32 -> value != (int) value;
            default -> false;
        };
    }

    private static DataType typeHolding(NDArray x, Object y) {
        return y instanceof Number n && isOutOfRange(x, n) ? DataType.INT64 : commonType(x, y);
    }

    /** Returns the type that holds both. */
    public static DataType wider(DataType a, DataType b) {
        if (a != b && a.isInteger() && b.isInteger() && a.getNumOfBytes() == b.getNumOfBytes()) {
            return DataType.INT32; // Signed and unsigned bytes.
        }
        return BY_WIDTH.indexOf(a) > BY_WIDTH.indexOf(b) ? a : b;
    }

    /** Returns the shape that both shapes broadcast to. */
    public static Shape broadcast(String operation, Shape a, Shape b) {
        long[] sizes = new long[Math.max(a.dimension(), b.dimension())];
        for (int fromEnd = 1; fromEnd <= sizes.length; fromEnd++) {
            long left = fromEnd > a.dimension() ? 1 : a.get(a.dimension() - fromEnd);
            long right = fromEnd > b.dimension() ? 1 : b.get(b.dimension() - fromEnd);
            if (left != right && left != 1 && right != 1) {
                throw new DataException(
                        operation
                                + " cannot combine the shapes "
                                + a
                                + " and "
                                + b
                                + ". Counting from the last axis, each pair of sizes must be equal"
                                + " or include a 1.");
            }
            sizes[sizes.length - fromEnd] = left == 1 ? right : left;
        }
        return new Shape(sizes);
    }

    private static NDArray binary(
            String operation, NDArray x, Object y, DataType operands, DataType result) {
        if (y instanceof NDArray other) {
            Shape shape = broadcast(operation, x.getShape(), other.getShape());
            return Dispatch.apply(
                    operation, shape, result, Map.of(), cast(x, operands), cast(other, operands));
        }
        if (operands.isInteger() && y instanceof Number n && needsArray(x, n)) {
            try (NDArray number = scalarLike(x, n)) {
                return binary(operation, x, number, operands, result);
            }
        }
        return Dispatch.apply(operation, x.getShape(), result, Map.of(), cast(x, operands), y);
    }

    /** MXNet takes a number as a double, and each engine narrows it in its own way. */
    private static boolean needsArray(NDArray x, Number n) {
        return isOutOfRange(x, n) || Math.abs(n.doubleValue()) >= LARGEST_EXACT_DOUBLE;
    }
}
