package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.NoSuchElementException;
import java.util.Objects;
import java.util.TreeMap;
import java.util.function.BiFunction;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/** What an index does to each axis in turn. Not thread-safe. */
public final class Index {
    private static final Pattern SLICE = Pattern.compile("([^:]*):([^:]*)(?::([^:]*))?");

    private final List<Step> steps = new ArrayList<>();
    private int ellipsis = -1;

    /** One entry, which uses up this many of the array's axes and leaves that many. */
    private record Step(
            int uses,
            int leaves,
            BiFunction<NDArray, Integer, NDArray> apply,
            BiFunction<Layout, Integer, Layout> view) {
        /** Makes one that copies. */
        Step(int uses, int leaves, BiFunction<NDArray, Integer, NDArray> apply) {
            this(uses, leaves, apply, (layout, axis) -> null);
        }
    }

    /** Appends entries as NumPy writes them, with each {} standing for the next argument. */
    public void parse(String text, Object... arguments) {
        Iterator<Object> remaining = Arrays.asList(arguments).iterator();
        try {
            for (String entry : text.split(",", -1)) {
                parseEntry(entry.strip(), remaining);
            }
        } catch (NumberFormatException | NoSuchElementException | ClassCastException e) {
            throw new IllegalArgumentException(
                    "\""
                            + text
                            + "\" is not an index. Write entries such as 2, -1, :, 1:5, ::2, ... or"
                            + " null, with an argument for each {}.",
                    e);
        }
        if (remaining.hasNext()) {
            throw new IllegalArgumentException(
                    "The index \"" + text + "\" has fewer {} than arguments. Give one for each.");
        }
    }

    /** Appends one position, whose axis is dropped. */
    public void fix(long position) {
        steps.add(
                new Step(
                        1,
                        0,
                        (x, axis) -> {
                            long size = x.size(axis);
                            if (position < -size || position >= size) {
                                throw new DataException(
                                        "The index "
                                                + position
                                                + " is outside axis "
                                                + axis
                                                + " of the shape "
                                                + x.getShape()
                                                + ".");
                            }
                            long start = Math.floorMod(position, size);
                            return Shapes.narrow(x, axis, start, start + 1).squeeze(axis);
                        },
                        (layout, axis) ->
                                layout.slice(
                                                axis,
                                                Math.floorMod(position, layout.shape().get(axis)),
                                                1,
                                                1)
                                        .reshape(Shapes.without(layout.shape(), axis))));
    }

    /** Appends a range, whose null ends are open. */
    public void slice(Long from, Long to, long step) {
        if (step == 0) {
            throw new IllegalArgumentException("A slice cannot have a step of 0.");
        }
        steps.add(
                new Step(
                        1,
                        1,
                        (x, axis) -> {
                            long size = x.size(axis);
                            long start = bound(from, size, step, step > 0 ? 0 : size - 1);
                            long stop = bound(to, size, step, step > 0 ? size : -1);
                            if (step == 1 && stop - start == size) {
                                return x;
                            } else if (step == 1) {
                                return Shapes.narrow(x, axis, start, Math.max(start, stop));
                            }
                            long[] positions =
                                    LongStream.iterate(
                                                    start,
                                                    i -> step > 0 ? i < stop : i > stop,
                                                    i -> i + step)
                                            .toArray();
                            return Shapes.take(x, x.getManager().create(positions), axis);
                        },
                        (layout, axis) -> {
                            long size = layout.shape().get(axis);
                            long start = bound(from, size, step, 0);
                            long count = (bound(to, size, step, size) - start + step - 1) / step;
                            return step < 0 ? null : layout.slice(axis, start, count, step);
                        }));
    }

    /** Appends as many whole axes as the other entries leave. */
    public void ellipsis() {
        if (ellipsis >= 0) {
            throw new IllegalArgumentException("An index can have only one ellipsis.");
        }
        ellipsis = steps.size();
    }

    /**
     * Appends a choice along one axis for each position on the others. The axis stays, with size 1.
     */
    public void pick(NDArray choices) {
        steps.add(new Step(1, 1, (x, axis) -> Reductions.pick(x, choices, axis).expandDims(axis)));
    }

    /**
     * Appends an array of positions along one axis, or a mask over as many axes as it has. Several
     * are broadcast together, as in NumPy.
     */
    public void take(NDArray positions) {
        boolean mask = positions.getDataType().isBoolean();
        steps.add(new Step(mask ? positions.getShape().dimension() : 1, 1, new Taking(positions)));
    }

    /** Appends a new axis of size 1. */
    public void insert() {
        steps.add(
                new Step(
                        0,
                        1,
                        NDArray::expandDims,
                        (layout, axis) ->
                                layout.reshape(
                                        layout.shape()
                                                .slice(0, axis)
                                                .add(1)
                                                .addAll(layout.shape().slice(axis)))));
    }

    /** Returns its mask, if it is nothing but one over the first axes of a shape, and else null. */
    NDArray onlyMask(Shape shape) {
        if (steps.size() != 1 || ellipsis == 0 || !(steps.get(0).apply instanceof Taking taking)) {
            return null;
        }
        Shape masked = taking.positions.getShape();
        boolean fits =
                masked.dimension() <= shape.dimension()
                        && shape.slice(0, masked.dimension()).equals(masked);
        return fits && taking.positions.getDataType().isBoolean() ? taking.positions : null;
    }

    /** Returns a copy of the indexed elements. */
    public NDArray applyTo(NDArray array) {
        int spare = array.getShape().dimension() - steps.stream().mapToInt(Step::uses).sum();
        if (spare < 0) {
            throw new DataException(
                    "The index has "
                            + -spare
                            + " more axes than the shape "
                            + array.getShape()
                            + ".");
        }
        return Elementwise.fused(
                new NDList(array),
                only -> {
                    NDArray result = only.head();
                    Map<Integer, Taking> takings = new TreeMap<>();
                    int axis = 0;
                    for (int i = 0; i < steps.size(); i++) {
                        axis += i == ellipsis ? spare : 0;
                        result = steps.get(i).apply.apply(result, axis);
                        if (steps.get(i).apply instanceof Taking taking) {
                            takings.put(axis, taking);
                        }
                        axis += steps.get(i).leaves;
                    }
                    result = takings.isEmpty() ? result : takeTogether(result, takings);
                    return result == only.head() ? result.duplicate() : result;
                });
    }

    /** Returns where the indexed elements lie, or null if it is an index that copies them. */
    public Layout viewOf(Layout whole) {
        int spare = whole.shape().dimension() - steps.stream().mapToInt(Step::uses).sum();
        Layout layout = steps.isEmpty() ? whole.reshape(whole.shape()) : whole;
        int axis = 0;
        for (int i = 0; i < steps.size() && layout != null; i++) {
            axis += i == ellipsis ? spare : 0;
            layout = steps.get(i).view.apply(layout, axis);
            axis += steps.get(i).leaves;
        }
        return layout;
    }

    private void parseEntry(String entry, Iterator<Object> arguments) {
        Matcher range = SLICE.matcher(entry.equals("*") ? ":" : entry);
        if (range.matches()) {
            Long from = number(range.group(1), arguments);
            Long to = number(range.group(2), arguments);
            slice(from, to, Objects.requireNonNullElse(number(range.group(3), arguments), 1L));
        } else if (entry.equals("...")) {
            ellipsis();
        } else if (entry.equals("null")) {
            insert();
        } else {
            Object given = entry.equals("{}") ? arguments.next() : Long.valueOf(entry);
            if (given instanceof NDArray positions) {
                take(positions);
            } else {
                fix(((Number) given).longValue());
            }
        }
    }

    private static Long number(String text, Iterator<Object> arguments) {
        if (text == null || text.isBlank()) {
            return null;
        }
        return text.strip().equals("{}")
                ? ((Number) arguments.next()).longValue()
                : Long.parseLong(text.strip());
    }

    private static long bound(Long given, long size, long step, long open) {
        if (given == null) {
            return open;
        }
        long lowest = step > 0 ? 0 : -1;
        return Math.max(lowest, Math.min(given < 0 ? given + size : given, size + lowest));
    }

    /** The positions' axes replace those that they index, or come first if those lie apart. */
    private static NDArray takeTogether(NDArray x, Map<Integer, Taking> takings) {
        int[] axes = takings.keySet().stream().mapToInt(axis -> axis).toArray();
        if (axes.length == 1) {
            return Shapes.take(x, takings.get(axes[0]).numbers(), axes[0]);
        }
        if (axes.length == 2 && axes[0] == 0 && isEachRow(x, takings.get(0).positions)) {
            NDArray choices = takings.get(axes[1]).positions;
            if (choices.getShape().equals(new Shape(x.size(0)))
                    && !choices.getDataType().isBoolean()) {
                return oneOfEachRow(x, checked(x, choices, axes[1]), axes[1]);
            }
        }
        NDArray flat = null;
        for (int axis : axes) {
            // Each is checked by itself, since a bad one could still give a sum that is in range.
            NDArray checked = checked(x, takings.get(axis).numbers(), axis);
            flat = flat == null ? checked : flat.mul(x.size(axis)).add(checked);
        }
        if (axes[axes.length - 1] - axes[0] < axes.length) {
            return Shapes.take(
                    Rearranging.flatten(x, axes[0], axes[axes.length - 1]), flat, axes[0]);
        }
        int[] others =
                IntStream.of(Reductions.allAxes(x))
                        .filter(axis -> !takings.containsKey(axis))
                        .toArray();
        return Shapes.take(
                Rearranging.flatten(Rearranging.toEnd(x, others), 0, axes.length - 1), flat, 0);
    }

    private static NDArray checked(NDArray x, NDArray positions, int axis) {
        NDArray all = x.getManager().arange(0, (int) x.size(axis), 1, DataType.INT64);
        return Shapes.take(all, positions, 0);
    }

    /** Tells whether positions are known to be 0, 1, 2 and so on, one for each row. */
    private static boolean isEachRow(NDArray x, NDArray positions) {
        NDArray uncast = Dispatch.sourceOf(positions, "cast", 0);
        NDArray source = uncast == null ? positions : uncast;
        if (x.size() == 0
                || !positions.getShape().equals(new Shape(x.size(0)))
                || positions.getDataType().isBoolean()
                || !Values.areKnown(source)) {
            return false;
        }
        return Values.arePositions(Values.doubles(source));
    }

    /** A gather keeps the rows apart, so that devices can share them out. */
    private static NDArray oneOfEachRow(NDArray x, NDArray choices, int axis) {
        long[] sizes = new long[x.getShape().dimension()];
        Arrays.setAll(sizes, i -> i == 0 ? x.size(0) : 1);
        NDArray index = choices.reshape(sizes).broadcast(Shape.update(x.getShape(), axis, 1));
        return Ordering.gather(x, index, axis).squeeze(axis);
    }

    /** As a step, it only makes one axis of a mask's. All the takings are then made together. */
    private record Taking(NDArray positions) implements BiFunction<NDArray, Integer, NDArray> {
        @Override
        public NDArray apply(NDArray x, Integer axis) {
            if (!positions.getDataType().isBoolean()) {
                return x;
            }
            Shape shape = x.getShape();
            int end = axis + positions.getShape().dimension();
            if (!shape.slice(axis, end).equals(positions.getShape())) {
                throw new DataException(
                        "A mask of shape "
                                + positions.getShape()
                                + " does not fit an array of shape "
                                + shape
                                + ".");
            }
            return end == axis + 1
                    ? x
                    : x.reshape(
                            shape.slice(0, axis).add(positions.size()).addAll(shape.slice(end)));
        }

        NDArray numbers() {
            if (positions.getDataType().isBoolean()) {
                // The result's shape depends on the mask's values, so they are read now.
                boolean[] mask = positions.toBooleanArray();
                int[] chosen = IntStream.range(0, mask.length).filter(i -> mask[i]).toArray();
                NDArray numbers = positions.getManager().create(chosen);
                Recording.noteSelection(numbers, positions);
                return numbers;
            }
            return positions;
        }
    }
}
