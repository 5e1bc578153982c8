package dev.trainbridge.internal.array;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Map;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/** Operations that change only an array's shape, and the arithmetic of shapes. */
public final class Shapes {
    private Shapes() {}

    /** Reshapes an array. One size may be -1. */
    public static NDArray reshape(NDArray x, Shape wanted) {
        long[] sizes = wanted.getShape();
        long known = LongStream.of(sizes).filter(size -> size >= 0).reduce(1, Math::multiplyExact);
        int unknown = LongStream.of(sizes).boxed().toList().indexOf(-1L);
        if (unknown >= 0 && known > 0) {
            sizes[unknown] = x.size() / known;
        }
        Shape shape = new Shape(sizes);
        if (shape.size() != x.size()) {
            throw new DataException(
                    "An array of shape "
                            + x.getShape()
                            + " cannot be reshaped to "
                            + wanted
                            + ". The sizes must agree; inside a block, write the number of rows as"
                            + " -1, since each device sees only its own.");
        }
        if (Trace.records(x)) {
            return Dispatch.apply("reshape", shape, x.getDataType(), Map.of("shape", sizes), x);
        }
        return Copies.reshaped((HostArray) x, shape, x.getManager());
    }

    /** Reshapes labels and never broadcasts them: a column against a row would give a square. */
    public static NDArray labelsAs(NDArray labels, Shape needed) {
        if (labels.size() != needed.size()) {
            throw new DataException(
                    "The labels have shape "
                            + labels.getShape()
                            + ", but the prediction needs "
                            + needed
                            + ". Check the size of the last layer and the shape of the labels.");
        }
        return labels.getShape().equals(needed) ? labels : labels.reshape(needed);
    }

    /** Returns an axis counted from the front. */
    public static int axis(Shape shape, int axis) {
        if (axis < -shape.dimension() || axis >= shape.dimension()) {
            throw new DataException("An array of shape " + shape + " has no axis " + axis + ".");
        }
        return Math.floorMod(axis, shape.dimension());
    }

    /** Returns a shape less these axes. */
    public static Shape without(Shape shape, int... axes) {
        return new Shape(
                IntStream.range(0, shape.dimension())
                        .filter(axis -> IntStream.of(axes).noneMatch(dropped -> dropped == axis))
                        .mapToLong(shape::get)
                        .toArray());
    }
}
