package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Count;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Arrays;
import java.util.BitSet;
import java.util.Map;

/** The shapes and types of operations along axes. */
public final class Reductions {
    private Reductions() {}

    /** Returns every axis of an array. */
    public static int[] allAxes(NDArray x) {
        int[] axes = new int[x.getShape().dimension()];
        Arrays.setAll(axes, axis -> axis);
        return axes;
    }

    /** Sums along axes. Integers and truth values are summed as INT64. */
    public static NDArray sum(NDArray x, int[] axes, boolean keepDims) {
        return reduce("sum", widened(x), axes, keepDims);
    }

    /** Multiplies along axes, in the type of a sum. */
    public static NDArray prod(NDArray x, int[] axes, boolean keepDims) {
        return reduce("prod", widened(x), axes, keepDims);
    }

    private static NDArray widened(NDArray x) {
        return x.getDataType().isFloating() ? x : Elementwise.cast(x, DataType.INT64);
    }

    /** Averages along axes. */
    public static NDArray mean(NDArray x, int[] axes, boolean keepDims) {
        long count = x.getShape().size(checked(x, axes));
        return Elementwise.fused(
                new NDList(x), only -> averaged(sum(Elementwise.asReal(x), axes, keepDims), count));
    }

    /** Divides a sum by the number of its terms. */
    public static NDArray averaged(NDArray sum, long terms) {
        return sum.div(new Count(terms));
    }

    /** Applies an operation that drops axes and keeps the type. */
    public static NDArray reduce(String operation, NDArray x, int[] axes, boolean keepDims) {
        int[] dropped = checked(x, axes);
        if (dropped.length == 0) {
            return x.duplicate();
        }
        Shape shape = Shapes.without(x.getShape(), dropped);
        NDArray reduced =
                x.getShape().size(dropped) == 0
                        ? ofNothing(operation, x, shape)
                        : Dispatch.apply(
                                operation, shape, x.getDataType(), Map.of("axes", dropped), x);
        long[] kept = x.getShape().getShape();
        for (int axis : dropped) {
            kept[axis] = 1;
        }
        return keepDims ? reduced.reshape(kept) : reduced;
    }

    /** Divides each vector along an axis by its p-norm, or by a floor if that is greater. */
    public static NDArray normalize(NDArray x, double exponent, int axis, double floor) {
        Settings.check(exponent > 0, "A norm's exponent is " + exponent + ". Give one above 0.");
        int[] axes = {axis};
        return Elementwise.fused(
                new NDList(x),
                only -> {
                    if (Double.isInfinite(exponent)) {
                        return x.div(x.abs().max(axes, true).maximum(floor));
                    }
                    NDArray powers = x.abs().pow(exponent).sum(axes, true);
                    // A root has no gradient at zero, so a vector of zeros takes the root of 1.
                    NDArray zero = powers.eq(0);
                    return x.div(powers.add(zero).pow(1 / exponent).sub(zero).maximum(floor));
                });
    }

    /** Returns running sums. */
    public static NDArray cumSum(NDArray x, int axis) {
        NDArray terms = widened(x);
        return Dispatch.apply(
                "cumsum",
                x.getShape(),
                terms.getDataType(),
                Map.of("axis", Shapes.axis(x.getShape(), axis)),
                terms);
    }

    /** Finds where the greatest values are. */
    public static NDArray argMax(NDArray x, int axis) {
        return isWideInteger(x) ? firstOf("max", x, axis) : argMaxOfReals(x, axis);
    }

    /** Finds where the least values are. */
    public static NDArray argMin(NDArray x, int axis) {
        return isWideInteger(x)
                ? firstOf("min", x, axis)
                : argMaxOfReals(Elementwise.asReal(x).neg(), axis);
    }

    /** As floats, large ones that are close together would become equal. */
    private static boolean isWideInteger(NDArray x) {
        return x.getDataType() == DataType.INT32 || x.getDataType() == DataType.INT64;
    }

    private static NDArray firstOf(String extreme, NDArray x, int axis) {
        return Elementwise.fused(
                () -> argMaxOfReals(x.eq(reduce(extreme, x, new int[] {axis}, true)), axis));
    }

    private static NDArray argMaxOfReals(NDArray x, int axis) {
        int along = Shapes.axis(x.getShape(), axis);
        if (x.size(along) == 0) {
            throw emptyError(x);
        }
        return Dispatch.apply(
                "argmax",
                Shapes.without(x.getShape(), along),
                DataType.INT64,
                Map.of("axis", along),
                Elementwise.asReal(x));
    }

    /** Applies an operation on reals that keeps the shape. */
    public static NDArray along(String operation, NDArray x, int axis) {
        NDArray real = Elementwise.asReal(x);
        return Dispatch.apply(
                operation,
                x.getShape(),
                real.getDataType(),
                Map.of("axis", Shapes.axis(x.getShape(), axis)),
                real);
    }

    /** Takes, at each position, the element of the class that its label names. */
    public static NDArray pick(NDArray x, NDArray labels, int axis) {
        int along = Shapes.axis(x.getShape(), axis);
        Shape positions = Shapes.without(x.getShape(), along);
        return Dispatch.apply(
                "pick",
                positions,
                x.getDataType(),
                Map.of("axis", along),
                x,
                Shapes.labelsAs(labels, positions));
    }

    /** Sums the cross-entropy of logits, whose classes are on the last axis, over all positions. */
    public static NDArray crossEntropy(NDArray logits, NDArray labels) {
        NDArray real = Elementwise.asReal(logits);
        int last = Shapes.axis(real.getShape(), -1);
        return Dispatch.apply(
                "cross_entropy",
                new Shape(),
                real.getDataType(),
                Map.of("axis", last),
                real,
                Shapes.labelsAs(labels, real.getShape().slice(0, last)));
    }

    /** MXNet has no arrays without elements. */
    private static NDArray ofNothing(String operation, NDArray x, Shape shape) {
        return switch (operation) {
            case "sum" -> x.getManager().zeros(shape, x.getDataType());
            case "prod" -> x.getManager().ones(shape, x.getDataType());
            default -> throw emptyError(x);
        };
    }

    private static DataException emptyError(NDArray x) {
        return new DataException(
                "An empty axis of the shape " + x.getShape() + " has no greatest or least value.");
    }

    private static int[] checked(NDArray x, int[] axes) {
        BitSet set = Shapes.setOf(Shapes.axes(x.getShape(), axes));
        int[] ordered = new int[set.cardinality()];
        int axis = -1;
        for (int i = 0; i < ordered.length; i++) {
            axis = set.nextSetBit(axis + 1);
            ordered[i] = axis;
        }
        return ordered;
    }
}
