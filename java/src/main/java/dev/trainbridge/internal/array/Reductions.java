package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Map;
import java.util.stream.IntStream;

/** The shapes and types of operations along axes. */
public final class Reductions {
    private Reductions() {}

    /** Returns every axis of an array. */
    public static int[] allAxes(NDArray x) {
        return IntStream.range(0, x.getShape().dimension()).toArray();
    }

    /** Sums along axes. Integers and truth values are summed as INT64. */
    public static NDArray sum(NDArray x, int[] axes, boolean keepDims) {
        return reduce(
                "sum",
                x.getDataType().isFloating() ? x : Elementwise.cast(x, DataType.INT64),
                axes,
                keepDims);
    }

    /** Averages along axes. */
    public static NDArray mean(NDArray x, int[] axes, boolean keepDims) {
        return sum(Elementwise.asReal(x), axes, keepDims).div(x.getShape().size(checked(x, axes)));
    }

    /** Applies an operation that drops axes and keeps the type. */
    public static NDArray reduce(String operation, NDArray x, int[] axes, boolean keepDims) {
        int[] dropped = checked(x, axes);
        if (dropped.length == 0) {
            return x.duplicate();
        }
        NDArray reduced =
                Dispatch.apply(
                        operation,
                        Shapes.without(x.getShape(), dropped),
                        x.getDataType(),
                        Map.of("axes", dropped),
                        x);
        long[] kept = x.getShape().getShape();
        IntStream.of(dropped).forEach(axis -> kept[axis] = 1);
        return keepDims ? reduced.reshape(kept) : reduced;
    }

    /** Returns running sums. */
    public static NDArray cumSum(NDArray x, int axis) {
        NDArray terms = x.getDataType().isFloating() ? x : Elementwise.cast(x, DataType.INT64);
        return Dispatch.apply(
                "cumsum",
                x.getShape(),
                terms.getDataType(),
                Map.of("axis", Shapes.axis(x.getShape(), axis)),
                terms);
    }

    /** Finds where the greatest values are. */
    public static NDArray argMax(NDArray x, int axis) {
        int along = Shapes.axis(x.getShape(), axis);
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

    private static int[] checked(NDArray x, int[] axes) {
        return IntStream.of(axes)
                .map(axis -> Shapes.axis(x.getShape(), axis))
                .sorted()
                .distinct()
                .toArray();
    }
}
