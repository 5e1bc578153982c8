package dev.trainbridge.internal.ops;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.View;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.function.BinaryOperator;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/**
 * Where a view's elements lie in the array that it shares them with: the operations that select
 * them, each with its inverse. The strides are PyTorch's, and say which reshapes are views.
 */
public final class Layout implements View.Selection {
    private final Layout before;
    private final Shape shape;
    private final long[] strides;
    private final UnaryOperator<NDArray> select;
    private final BinaryOperator<NDArray> putBack; // Of the whole, and the part's new values.

    private Layout(
            Layout before,
            Shape shape,
            long[] strides,
            UnaryOperator<NDArray> select,
            BinaryOperator<NDArray> putBack) {
        this.before = before;
        this.shape = shape;
        this.strides = strides;
        this.select = select;
        this.putBack = putBack;
    }

    /** Makes a result a view of its source, unless the step gives null since it copies. */
    public static void link(View.Source source, HostArray result, UnaryOperator<Layout> step) {
        Shape shape = source.array().getShape();
        source.link(result, own -> step.apply(own == null ? whole(shape) : (Layout) own));
    }

    private static Layout whole(Shape shape) {
        long[] strides = new long[shape.dimension()];
        long stride = 1;
        for (int axis = strides.length - 1; axis >= 0; axis--) {
            strides[axis] = stride;
            stride *= shape.get(axis);
        }
        return new Layout(null, shape, strides, null, null);
    }

    /** Returns null if no strides give the elements in their order, so that they are copied. */
    public Layout reshape(Shape target) {
        long[] found = new long[target.dimension()];
        int axis = found.length - 1;
        long stride = 1;
        long run = 1; // Of evenly spaced elements, which the new axes have yet to use up.
        for (int own = strides.length - 1; own >= 0; own--) {
            if (shape.get(own) > 1) {
                if (run > 1 && strides[own] != stride * run) {
                    return null;
                }
                stride = run > 1 ? stride : strides[own];
                run *= shape.get(own);
            }
            for (; axis >= 0 && run % target.get(axis) == 0; axis--) {
                found[axis] = stride;
                stride *= target.get(axis);
                run /= target.get(axis);
            }
        }
        return then(target, found, x -> x.reshape(target), (x, part) -> part.reshape(shape));
    }

    public Layout transpose(int[] axes) {
        int[] order = Shapes.axes(shape, axes);
        int[] back = new int[order.length];
        long[] sizes = new long[order.length];
        long[] found = new long[order.length];
        for (int axis = 0; axis < order.length; axis++) {
            back[order[axis]] = axis;
            sizes[axis] = shape.get(order[axis]);
            found[axis] = strides[order[axis]];
        }
        return then(
                new Shape(sizes),
                found,
                x -> x.transpose(order),
                (x, part) -> part.transpose(back));
    }

    /** Keeps so many positions of an axis. The step is above 0. */
    public Layout slice(int axis, long start, long count, long step) {
        long[] found = strides.clone();
        found[axis] *= step;
        Shape sliced = Shape.update(shape, axis, count);
        if (step > 1) {
            return scattered(
                    sliced, found, x -> Shapes.remap(x, axis, count, i -> start + i * step));
        }
        return then(
                sliced,
                found,
                x -> Shapes.narrow(x, axis, start, start + count),
                (x, part) ->
                        Shapes.concat(
                                new NDList(
                                        Shapes.narrow(x, axis, 0, start),
                                        part,
                                        Shapes.narrow(x, axis, start + count, x.size(axis))),
                                axis));
    }

    public Layout diagonal(int offset, int first, int second, Shape target) {
        int[] axes = Shapes.axes(shape, new int[] {first, second});
        LongStream others =
                IntStream.range(0, strides.length)
                        .filter(axis -> axis != axes[0] && axis != axes[1])
                        .mapToLong(axis -> strides[axis]);
        long along = strides[axes[0]] + strides[axes[1]];
        return scattered(
                target,
                LongStream.concat(others, LongStream.of(along)).toArray(),
                x -> Rearranging.diagonal(x, offset, first, second));
    }

    public Layout broadcast(Shape target) {
        if (target.size() == shape.size()) {
            return reshape(target);
        }
        long[] found = new long[target.dimension()];
        for (int axis = 0; axis < strides.length; axis++) {
            found[found.length - strides.length + axis] = shape.get(axis) == 1 ? 0 : strides[axis];
        }
        return then(
                target,
                found,
                x -> x.broadcast(target),
                (x, part) -> {
                    throw new UnsupportedOperationException(
                            "An array that broadcast has made cannot be edited in place, since"
                                    + " several of its elements are one. Edit a duplicate of it.");
                });
    }

    /** As on PyTorch, an edit changes the original's values, and not its gradient's path. */
    public Layout stopGradient() {
        return then(
                shape,
                strides,
                NDArray::stopGradient,
                (x, part) ->
                        Recording.isDifferentiating() && Recording.current().needsGradient(x)
                                ? x.sub(x.stopGradient()).add(part.stopGradient())
                                : part.duplicate());
    }

    /** For elements that were selected elsewhere. An edit that they would share is refused. */
    public Layout unknown(Shape target, String refusal) {
        UnaryOperator<NDArray> refuse =
                x -> {
                    throw new UnsupportedOperationException(refusal);
                };
        return then(target, whole(target).strides, refuse, (x, part) -> refuse.apply(x));
    }

    Shape shape() {
        return shape;
    }

    @Override
    public NDArray select(NDArray original) {
        NDArray part = original;
        for (Layout step : steps()) {
            part = step.select.apply(part);
        }
        return part;
    }

    @Override
    public NDArray putBack(NDArray original, NDArray values) {
        List<Layout> steps = steps();
        List<NDArray> wholes = new ArrayList<>(List.of(original));
        for (Layout step : steps.subList(0, steps.size() - 1)) {
            wholes.add(step.select.apply(wholes.get(wholes.size() - 1)));
        }
        NDArray part = values;
        for (int i = steps.size() - 1; i >= 0; i--) {
            part = steps.get(i).putBack.apply(wholes.get(i), part);
        }
        return part;
    }

    @Override
    public NDArray restore(NDArray original, NDArray values) {
        return Assignment.replaced(original, this::select, values);
    }

    private List<Layout> steps() {
        List<Layout> steps = new ArrayList<>();
        for (Layout step = this; step.before != null; step = step.before) {
            steps.add(step);
        }
        Collections.reverse(steps);
        return steps;
    }

    private Layout scattered(Shape target, long[] found, UnaryOperator<NDArray> selection) {
        return then(target, found, selection, (x, part) -> Assignment.replaced(x, selection, part));
    }

    private Layout then(
            Shape target,
            long[] found,
            UnaryOperator<NDArray> selection,
            BinaryOperator<NDArray> inverse) {
        return new Layout(this, target, found, selection, inverse);
    }
}
