package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import java.util.Map;
import java.util.stream.IntStream;

/** Sorting, and picking elements by arrays of positions. */
public final class Ordering {
    private Ordering() {}

    /** Returns the positions that would sort an axis. Equal values keep their order. */
    public static NDArray argSort(NDArray x, int axis, boolean ascending) {
        NDArray keys = x.getDataType().isFloating() ? x : x.toType(DataType.INT64, false);
        return Dispatch.apply(
                "argsort",
                x.getShape(),
                DataType.INT64,
                Map.of("axis", Shapes.axis(x.getShape(), axis), "ascending", ascending),
                keys);
    }

    /** Returns the first k values of a sorted axis, and their positions. */
    public static NDList top(NDArray x, long k, int axis, boolean ascending) {
        int along = Shapes.axis(x.getShape(), axis);
        if (k < 0 || k > x.size(along)) {
            throw new DataException(
                    "Axis "
                            + axis
                            + " of the shape "
                            + x.getShape()
                            + " has no "
                            + k
                            + " values. Ask for at most "
                            + x.size(along)
                            + ".");
        }
        return Dispatch.together(
                () -> {
                    NDArray positions = Shapes.narrow(argSort(x, along, ascending), along, 0, k);
                    return new NDList(gather(x, positions, along), positions);
                });
    }

    /** Takes, at each position of the index, the element that it names along an axis. */
    public static NDArray gather(NDArray x, NDArray index, int axis) {
        int along = Shapes.axis(x.getShape(), axis);
        int[] others =
                IntStream.of(Reductions.allAxes(x)).filter(other -> other != along).toArray();
        if (index.getShape().dimension() != x.getShape().dimension()
                || IntStream.of(others).anyMatch(other -> index.size(other) > x.size(other))) {
            throw new DataException(
                    "An index of shape "
                            + index.getShape()
                            + " cannot gather from the shape "
                            + x.getShape()
                            + " along axis "
                            + axis
                            + ". Give it as many axes, with the others no longer than the"
                            + " array's.");
        }
        return Elementwise.fused(
                new NDList(x),
                only -> {
                    NDArray source = x;
                    for (int other : others) {
                        source =
                                index.size(other) < x.size(other)
                                        ? Shapes.narrow(source, other, 0, index.size(other))
                                        : source;
                    }
                    return Dispatch.apply(
                            "gather",
                            index.getShape(),
                            x.getDataType(),
                            Map.of("axis", along),
                            source,
                            index);
                });
    }
}
