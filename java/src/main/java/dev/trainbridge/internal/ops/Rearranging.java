package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/** Rearrangements that are made of those in {@link Shapes}. */
public final class Rearranging {
    private Rearranging() {}

    /** Makes one axis of those from the first to the last, both included. */
    public static NDArray flatten(NDArray x, int first, int last) {
        Shape shape = x.getShape();
        int from = Shapes.axis(shape, first);
        int to = Shapes.axis(shape, last) + 1;
        Settings.check(from < to, "Axis " + first + " comes after axis " + last + ". Swap them.");
        return x.reshape(
                shape.slice(0, from).add(shape.slice(from, to).size()).addAll(shape.slice(to)));
    }

    /** Moves axes behind the others, in this order. */
    public static NDArray toEnd(NDArray x, int... axes) {
        List<Integer> moved =
                IntStream.of(axes).mapToObj(axis -> Shapes.axis(x.getShape(), axis)).toList();
        return x.transpose(
                IntStream.concat(
                                IntStream.of(Reductions.allAxes(x))
                                        .filter(axis -> !moved.contains(axis)),
                                IntStream.of(axes))
                        .toArray());
    }

    /** Repeats the last axes so many times each: whole, or else element by element. */
    public static NDArray repeat(NDArray x, long[] times, boolean whole) {
        Settings.check(
                LongStream.of(times).allMatch(count -> count >= 0),
                "An array cannot be repeated " + Arrays.toString(times) + " times.");
        return Elementwise.fused(
                () -> {
                    int missing = Math.max(0, times.length - x.getShape().dimension());
                    NDArray result = x.reshape(Window.all(missing, 1).addAll(x.getShape()));
                    for (int i = 0; i < times.length; i++) {
                        int axis = i - times.length;
                        if (times[i] != 1) {
                            result =
                                    whole
                                            ? result.tile(axis, times[i])
                                            : result.repeat(axis, times[i]);
                        }
                    }
                    return result;
                });
    }

    /** Returns how often the last axes must be repeated to have these sizes. */
    public static long[] timesToReach(Shape shape, Shape wanted) {
        int first = shape.dimension() - wanted.dimension();
        long[] times = new long[wanted.dimension()];
        for (int i = 0; i < times.length; i++) {
            if (first < 0
                    || shape.get(first + i) == 0
                    || wanted.get(i) % shape.get(first + i) != 0) {
                throw new DataException(
                        "An array of shape "
                                + shape
                                + " cannot be repeated to fill "
                                + wanted
                                + ". Give multiples of its last sizes.");
            }
            times[i] = wanted.get(i) / shape.get(first + i);
        }
        return times;
    }

    /**
     * Shifts axes, and brings what leaves one end in at the other. With no axes it is taken as
     * flat.
     */
    public static NDArray roll(NDArray x, long[] shifts, int[] axes) {
        Settings.check(
                shifts.length == Math.max(1, axes.length),
                "Give a roll one shift for each of its axes.");
        if (axes.length == 0) {
            return roll(x.flatten(), shifts, new int[] {0}).reshape(x.getShape());
        }
        NDArray rolled = x;
        for (int i = 0; i < axes.length; i++) {
            long size = x.size(axes[i]);
            long shift = shifts[i];
            rolled = Shapes.remap(rolled, axes[i], size, at -> Math.floorMod(at - shift, size));
        }
        return rolled;
    }

    /** Turns by right angles, from the first axis towards the second. */
    public static NDArray rotate(NDArray x, int turns, int[] axes) {
        Settings.check(
                axes.length == 2
                        && Shapes.axis(x.getShape(), axes[0]) != Shapes.axis(x.getShape(), axes[1]),
                "An array cannot turn in the axes " + Arrays.toString(axes) + ". Name two.");
        return Elementwise.fused(
                () ->
                        switch (Math.floorMod(turns, 4)) {
                            case 0 -> x.duplicate();
                            case 1 -> x.flip(axes[1]).swapAxes(axes[0], axes[1]);
                            case 2 -> x.flip(axes);
                            default -> x.flip(axes[0]).swapAxes(axes[0], axes[1]);
                        });
    }

    /** Drops two axes, and adds a last one that runs along a diagonal of theirs. */
    public static NDArray diagonal(NDArray x, int offset, int rowAxis, int columnAxis) {
        long columns = x.size(columnAxis);
        long row = Math.max(0, -offset);
        long column = Math.max(0, offset);
        long[] positions =
                LongStream.range(0, Math.min(x.size(rowAxis) - row, columns - column))
                        .map(i -> (row + i) * columns + column + i)
                        .toArray();
        return Elementwise.fused(
                () ->
                        Shapes.take(
                                flatten(toEnd(x, rowAxis, columnAxis), -2, -1),
                                x.getManager().create(positions),
                                x.getShape().dimension() - 2));
    }

    /** Takes the parts whose coordinates on the first axes lie along the index's first axis. */
    public static NDArray gatherNd(NDArray x, NDArray index) {
        if (index.getShape().isScalar()) {
            throw new DataException(
                    "gatherNd was given a scalar. Give one row of positions for each axis.");
        }
        return Elementwise.fused(
                () -> {
                    NDArray byRow = index.size(0) == 1 ? withinRows(x, index) : null;
                    if (byRow != null) {
                        return byRow;
                    }
                    Index entries = new Index();
                    for (long axis = 0; axis < index.size(0); axis++) {
                        entries.take(index.size(0) == 1 ? index.squeeze(0) : index.get(axis));
                    }
                    return entries.applyTo(x);
                });
    }

    /** Returns the coordinates of the elements that are not zero, which it must read. */
    public static NDArray nonzero(NDArray x) {
        Shape shape = x.getShape().isScalar() ? new Shape(1) : x.getShape();
        int rank = shape.dimension();
        double[] values = Values.doubles(x);
        int[] found = IntStream.range(0, values.length).filter(i -> values[i] != 0).toArray();
        long[] steps =
                IntStream.range(0, rank).mapToLong(axis -> shape.slice(axis + 1).size()).toArray();
        return Creation.computed(
                x.getManager(),
                new Shape(found.length, rank),
                DataType.INT64,
                i -> found[i / rank] / steps[i % rank] % shape.get(i % rank));
    }

    /** Returns an axis's distinct slices in order, where each old one went, and their counts. */
    public static NDList unique(NDArray x, int axis) {
        int along = Shapes.axis(x.getShape(), axis);
        int count = (int) x.size(along);
        int width = (int) Shapes.without(x.getShape(), along).size();
        int[] others =
                IntStream.of(Reductions.allAxes(x)).filter(other -> other != along).toArray();
        Number[] values = toEnd(x, others).toArray();
        Comparator<Number> byValue =
                x.getDataType().isFloating()
                        ? Comparator.comparingDouble(
                                value -> value.doubleValue() + 0.0) // Makes -0 into 0.
                        : Comparator.comparingLong(Number::longValue);
        Map<Integer, List<Integer>> alike =
                new TreeMap<>(
                        (a, b) ->
                                Arrays.compare(
                                        values,
                                        a * width,
                                        (a + 1) * width,
                                        values,
                                        b * width,
                                        (b + 1) * width,
                                        byValue));
        IntStream.range(0, count)
                .forEach(i -> alike.computeIfAbsent(i, first -> new ArrayList<>()).add(i));
        long[] places = new long[count];
        int place = 0;
        for (List<Integer> group : alike.values()) {
            for (int member : group) {
                places[member] = place;
            }
            place++;
        }
        NDManager manager = x.getManager();
        return new NDList(
                Shapes.take(
                        x,
                        manager.create(alike.keySet().stream().mapToLong(i -> i).toArray()),
                        along),
                manager.create(places),
                manager.create(alike.values().stream().mapToLong(List::size).toArray()));
    }

    /**
     * BERT flattens a batch's rows and steps, and takes some of each row's own steps from that.
     * Taken row by row, they need no meeting of the devices. Returns null for any other use.
     */
    private static NDArray withinRows(NDArray x, NDArray index) {
        // An export must hold for any positions, so it cannot read these.
        boolean reads = Dispatch.isDeferred() && !Recording.isLooking();
        NDArray batch = reads ? Dispatch.sourceOf(x, "reshape", 0) : null;
        if (batch == null) {
            return null;
        }
        Shape shape = batch.getShape();
        if (shape.dimension() != 3
                || !x.getShape().equals(new Shape(shape.size(0, 1), shape.tail()))
                || index.size() == 0
                || index.size() % shape.head() != 0) {
            return null;
        }
        long each = index.size() / shape.head();
        double[] steps = Values.doubles(index);
        Arrays.setAll(steps, i -> steps[i] - i / each * shape.get(1));
        if (DoubleStream.of(steps).anyMatch(step -> step < 0 || step >= shape.get(1))) {
            return null;
        }
        NDArray own = x.getManager().create(steps, new Shape(shape.head(), each, 1));
        return batch.gather(own.broadcast(shape.head(), each, shape.tail()), 1)
                .reshape(index.getShape().slice(1).add(shape.tail()));
    }
}
