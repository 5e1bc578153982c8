package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Arrays;
import java.util.BitSet;
import java.util.Map;
import java.util.function.LongUnaryOperator;
import java.util.stream.LongStream;

/** Operations that rearrange an array's elements, and the arithmetic of shapes. */
public final class Shapes {
    private Shapes() {}

    /** Reshapes an array. One size may be -1. */
    public static NDArray reshape(NDArray x, Shape wanted) {
        long[] sizes = wanted.getShape();
        long known = 1;
        int unknown = -1;
        for (int axis = 0; axis < sizes.length; axis++) {
            if (sizes[axis] == -1) {
                unknown = axis;
            } else if (sizes[axis] >= 0) {
                known = Math.multiplyExact(known, sizes[axis]);
            }
        }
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
                            + ". The sizes must agree.");
        }
        HostArray.of(x).requireOpen();
        return Dispatch.apply("reshape", shape, x.getDataType(), Map.of("shape", sizes), x);
    }

    /** Returns the same values, which stay as they are whatever becomes of a variable. */
    public static NDArray duplicate(NDArray x) {
        boolean follows = Recording.current() != null && HostArray.of(x).followsVariable();
        NDArray copy = follows ? Elementwise.unary("copy", x) : reshape(x, x.getShape());
        copy.setName(x.getName());
        return copy;
    }

    /** Drops axes of size 1. */
    public static NDArray squeeze(NDArray x, int[] axes) {
        int[] dropped = axes(x.getShape(), axes);
        if (x.getShape().size(dropped) != 1) {
            throw new DataException(
                    "The axes "
                            + Arrays.toString(axes)
                            + " of the shape "
                            + x.getShape()
                            + " cannot be squeezed. Name only axes of size 1.");
        }
        return x.reshape(without(x.getShape(), dropped));
    }

    /** Puts the axes in another order. */
    public static NDArray transpose(NDArray x, int[] axes) {
        int[] order = axes(x.getShape(), axes);
        if (order.length != x.getShape().dimension() || !without(x.getShape(), order).isScalar()) {
            throw new DataException(
                    Arrays.toString(axes)
                            + " is not an order for the shape "
                            + x.getShape()
                            + ". Name each axis once.");
        }
        long[] sizes = new long[order.length];
        Arrays.setAll(sizes, axis -> x.getShape().get(order[axis]));
        Shape shape = new Shape(sizes);
        return order.length < 2
                ? x.duplicate()
                : Dispatch.apply("transpose", shape, x.getDataType(), Map.of("axes", order), x);
    }

    /** Repeats an array along its missing axes and those of size 1. */
    public static NDArray broadcast(NDArray x, Shape shape) {
        if (!Elementwise.broadcast("broadcast", x.getShape(), shape).equals(shape)) {
            throw new DataException(
                    "An array of shape "
                            + x.getShape()
                            + " cannot be broadcast to the smaller "
                            + shape
                            + ".");
        }
        return x.getShape().equals(shape)
                ? x.duplicate()
                : Dispatch.apply(
                        "broadcast", shape, x.getDataType(), Map.of("shape", shape.getShape()), x);
    }

    /** Joins arrays along an axis. */
    public static NDArray concat(NDList arrays, int axis) {
        Shape first = arrays.head().getShape();
        int along = axis(first, axis);
        for (Shape other : arrays.getShapes()) {
            if (other.dimension() != first.dimension()
                    || !without(other, along).equals(without(first, along))) {
                throw new DataException(
                        "The shapes "
                                + first
                                + " and "
                                + other
                                + " cannot be joined along axis "
                                + axis
                                + ". Their other axes must agree.");
            }
        }
        DataType type =
                arrays.stream().map(NDArray::getDataType).reduce(Elementwise::wider).orElseThrow();
        Shape shape =
                Shape.update(
                        first, along, arrays.stream().mapToLong(array -> array.size(along)).sum());
        // MXNet has no arrays without elements.
        Object[] parts =
                arrays.stream()
                        .filter(array -> array.size() > 0 || shape.size() == 0)
                        .map(array -> array.toType(type, false))
                        .toArray();
        return Dispatch.apply("concat", shape, type, Map.of("axis", along), parts);
    }

    /** Cuts an array into equal parts. */
    public static NDList split(NDArray x, long sections, int axis) {
        if (sections < 1 || x.size(axis) % sections != 0) {
            throw new DataException(
                    "Axis "
                            + axis
                            + " of the shape "
                            + x.getShape()
                            + " cannot be cut into "
                            + sections
                            + " equal parts. Give the positions to cut at.");
        }
        long[] starts = new long[Math.toIntExact(sections)];
        Arrays.setAll(starts, part -> part * x.size(axis) / sections);
        return split(x, starts, axis);
    }

    /** Cuts an array before each position. As in DJL, a cut at either end makes no empty part. */
    public static NDList split(NDArray x, long[] positions, int axis) {
        long size = x.size(axis);
        long[] cuts = Arrays.copyOf(positions, positions.length + 1);
        cuts[positions.length] = size;
        Arrays.setAll(cuts, i -> Math.min(cuts[i] < 0 ? cuts[i] + size : cuts[i], size));
        Arrays.sort(cuts);
        NDList parts = new NDList();
        long start = 0;
        for (long cut : cuts) {
            if (cut > start) {
                parts.add(narrow(x, axis(x.getShape(), axis), start, cut));
                start = cut;
            }
        }
        return parts;
    }

    /** Keeps a range, which is within bounds, of an axis. */
    public static NDArray narrow(NDArray x, int axis, long start, long stop) {
        if (stop - start == x.size(axis)) {
            return x.duplicate();
        }
        Shape shape = Shape.update(x.getShape(), axis, stop - start);
        return start == stop
                ? x.getManager().zeros(shape, x.getDataType())
                : Dispatch.apply(
                        "narrow",
                        shape,
                        x.getDataType(),
                        Map.of("axis", axis, "start", start, "stop", stop),
                        x);
    }

    /** Replaces an axis by the axes of an array of positions along it. */
    public static NDArray take(NDArray x, NDArray positions, int axis) {
        Shape shape =
                x.getShape()
                        .slice(0, axis)
                        .addAll(positions.getShape())
                        .addAll(x.getShape().slice(axis + 1));
        if (shape.size() == 0) {
            return x.getManager().zeros(shape, x.getDataType());
        }
        if (positions.getShape().dimension() == 1) {
            return Dispatch.apply(
                    "take", shape, x.getDataType(), Map.of("axis", axis), x, positions);
        }
        return Dispatch.apply(
                        "take",
                        Shape.update(x.getShape(), axis, positions.size()),
                        x.getDataType(),
                        Map.of("axis", axis),
                        x,
                        positions.flatten())
                .reshape(shape);
    }

    /**
     * Makes an axis of this size, each of whose positions takes from the one that a function names.
     */
    public static NDArray remap(NDArray x, int axis, long size, LongUnaryOperator source) {
        return take(
                x,
                x.getManager().create(LongStream.range(0, size).map(source).toArray()),
                axis(x.getShape(), axis));
    }

    /** Reverses axes. */
    public static NDArray flip(NDArray x, int[] axes) {
        NDArray flipped = x;
        for (int axis : axes) {
            flipped =
                    Dispatch.apply(
                            "flip",
                            x.getShape(),
                            x.getDataType(),
                            Map.of("axis", axis(x.getShape(), axis)),
                            flipped);
        }
        return flipped;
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

    /** Returns axes counted from the front. */
    static int[] axes(Shape shape, int[] axes) {
        int[] counted = new int[axes.length];
        Arrays.setAll(counted, i -> axis(shape, axes[i]));
        return counted;
    }

    /** Returns a shape less these axes. */
    public static Shape without(Shape shape, int... axes) {
        BitSet dropped = setOf(axes);
        long[] sizes = shape.getShape();
        int count = 0;
        for (int axis = 0; axis < sizes.length; axis++) {
            if (!dropped.get(axis)) {
                sizes[count++] = sizes[axis];
            }
        }
        return new Shape(Arrays.copyOf(sizes, count));
    }

    static BitSet setOf(int[] axes) {
        BitSet set = new BitSet();
        for (int axis : axes) {
            set.set(axis);
        }
        return set;
    }
}
