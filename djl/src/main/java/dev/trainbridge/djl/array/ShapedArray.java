package dev.trainbridge.djl.array;

import static dev.trainbridge.djl.array.DjlManager.unwrap;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.View;
import dev.trainbridge.internal.ops.Assignment;
import dev.trainbridge.internal.ops.Index;
import dev.trainbridge.internal.ops.Rearranging;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.internal.ops.Window;
import java.util.Arrays;
import java.util.stream.IntStream;

/** The part of {@link DjlArray} that rearranges and selects elements. */
abstract class ShapedArray extends ReducingArray {
    ShapedArray(
            DjlManager manager,
            Device device,
            dev.trainbridge.ndarray.NDArray values,
            DataType type) {
        super(manager, device, values, type);
    }

    @Override
    public NDArray reshape(Shape shape) {
        return view(now(), move(x -> x.reshape(shape.getShape())));
    }

    @Override
    public NDArray flatten() {
        return view(now(), move(x -> x.flatten()));
    }

    @Override
    public NDArray flatten(int startDim, int endDim) {
        return isScalar()
                ? flatten()
                : view(now(), move(x -> Rearranging.flatten(x, startDim, endDim)));
    }

    @Override
    public NDArray expandDims(int axis) {
        return view(now(), move(x -> x.expandDims(axis)));
    }

    @Override
    public NDArray squeeze(int[] axes) {
        if (isScalar() && Arrays.equals(axes, new int[] {0})) {
            return view(now(), move(x -> x));
        }
        // PyTorch passes over an axis that is not of size 1.
        int[] dropped =
                followsMxnet()
                        ? axes
                        : IntStream.of(axes).filter(axis -> ours().size(axis) == 1).toArray();
        return view(now(), move(x -> x.squeeze(dropped)));
    }

    @Override
    public NDArray swapAxes(int axis1, int axis2) {
        int[] order = IntStream.range(0, getShape().dimension()).toArray();
        order[Shapes.axis(ours().getShape(), axis1)] = axis2;
        order[Shapes.axis(ours().getShape(), axis2)] = axis1;
        return transpose(order);
    }

    @Override
    public NDArray transpose() {
        int rank = getShape().dimension();
        return transpose(IntStream.range(0, rank).map(axis -> rank - 1 - axis).toArray());
    }

    @Override
    public NDArray transpose(int... axes) {
        return view(now(), move(x -> x.transpose(axes)), layout -> layout.transpose(axes));
    }

    @Override
    public NDArray flip(int... axes) {
        return move(x -> x.flip(axes));
    }

    @Override
    public NDArray rotate90(int times, int[] axes) {
        return move(x -> Rearranging.rotate(x, times, axes));
    }

    @Override
    public NDArray broadcast(Shape shape) {
        return view(
                now(),
                move(x -> x.broadcast(shape.getShape())),
                layout -> layout.broadcast(Types.ours(shape)));
    }

    @Override
    public NDArray pad(Shape padding, double value) {
        return move(x -> x.pad(Types.ours(padding), value));
    }

    @Override
    public NDList split(long[] indices, int axis) {
        View.Source source = now();
        NDList parts = results(Dispatch.together(() -> ours().split(indices, axis)));
        int along = Shapes.axis(ours().getShape(), axis);
        long next = 0;
        for (NDArray part : parts) {
            long start = next;
            view(source, part, layout -> layout.slice(along, start, part.size(along), 1));
            next += part.size(along);
        }
        return parts;
    }

    @Override
    public NDArray diagonal() {
        return diagonal(0);
    }

    @Override
    public NDArray diagonal(int offset) {
        return diagonal(offset, 0, 1);
    }

    @Override
    public NDArray diagonal(int offset, int axis1, int axis2) {
        View.Source source = now();
        DjlArray diagonal = move(x -> Rearranging.diagonal(x, offset, axis1, axis2));
        return view(
                source,
                diagonal,
                layout -> layout.diagonal(offset, axis1, axis2, diagonal.stored().getShape()));
    }

    @Override
    public NDArray tile(long repeats) {
        return isEmpty() ? duplicate() : tile(onEachAxis(repeats));
    }

    @Override
    public NDArray tile(int axis, long repeats) {
        return move(x -> x.tile(axis, repeats));
    }

    @Override
    public NDArray tile(long[] repeats) {
        return move(x -> Rearranging.repeat(x, repeats, true));
    }

    @Override
    public NDArray tile(Shape desiredShape) {
        return tile(Rearranging.timesToReach(ours().getShape(), Types.ours(desiredShape)));
    }

    @Override
    public NDArray repeat(long repeats) {
        return isEmpty() ? duplicate() : repeat(onEachAxis(repeats));
    }

    @Override
    public NDArray repeat(int axis, long repeats) {
        return move(x -> x.repeat(axis, repeats));
    }

    @Override
    public NDArray repeat(long[] repeats) {
        return move(x -> Rearranging.repeat(x, repeats, false));
    }

    @Override
    public NDArray repeat(Shape desiredShape) {
        return repeat(Rearranging.timesToReach(ours().getShape(), Types.ours(desiredShape)));
    }

    @Override
    public NDArray gather(NDArray index, int axis) {
        return move(x -> x.gather(unwrap(index), axis));
    }

    @Override
    public NDArray gatherNd(NDArray index) {
        return move(x -> Rearranging.gatherNd(x, unwrap(index)));
    }

    @Override
    public NDArray take(NDManager manager, NDArray index) {
        return new Indexer(manager).select(this, x -> x.take(Indexer.fromFront(index, size())));
    }

    @Override
    public NDArray put(NDArray index, NDArray value) {
        return result(
                Assignment.replaced(
                        ours(),
                        positions -> positions.take(Indexer.fromFront(index, size())),
                        unwrap(value).reshape(Types.ours(index.getShape()))),
                getDataType());
    }

    @Override
    public NDArray scatter(NDArray index, NDArray value, int axis) {
        return result(
                Assignment.scatter(ours(), unwrap(index), unwrap(value), axis), getDataType());
    }

    @Override
    public NDArray booleanMask(NDArray index, int axis) {
        Settings.check(
                !isScalar() && !index.isScalar(),
                "A scalar can neither be masked nor be a mask. Reshape it to (1).");
        dev.trainbridge.ndarray.NDArray mask =
                unwrap(index).toType(dev.trainbridge.ndarray.types.DataType.BOOLEAN, false);
        Index entries = new Index();
        IntStream.range(0, Shapes.axis(ours().getShape(), axis))
                .forEach(before -> entries.slice(null, null, 1));
        entries.take(mask);
        return move(entries::applyTo);
    }

    @Override
    public NDArray sequenceMask(NDArray sequenceLength) {
        return sequenceMask(sequenceLength, 0);
    }

    @Override
    public NDArray sequenceMask(NDArray sequenceLength, float value) {
        return move(x -> x.sequenceMask(unwrap(sequenceLength), value));
    }

    /** Implements a method that DJL has added since the release that this is compiled against. */
    public NDArray roll(long[] shifts, int[] axes) {
        return move(x -> Rearranging.roll(x, shifts, axes));
    }

    private long[] onEachAxis(long repeats) {
        return Window.all(Math.max(1, getShape().dimension()), repeats).getShape();
    }
}
