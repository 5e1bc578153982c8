package dev.trainbridge.djl.array;

import static dev.trainbridge.djl.array.DjlManager.unwrap;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.index.NDArrayIndexer;
import ai.djl.ndarray.types.DataType;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.ndarray.NDArrays;

/**
 * The operations that DJL keeps out of its arrays' interface. Its superclasses hold one group each,
 * and this class those that select, join, or take the array as their second operand.
 */
final class DjlArrayEx extends SlidingLayers {
    DjlArrayEx(DjlArray array) {
        super(array);
    }

    @Override
    public NDArray rdiv(Number n) {
        return array.map(x -> NDArrays.div(n, x));
    }

    @Override
    public NDArray rsub(Number n) {
        return array.map(x -> NDArrays.sub(n, array.beside(n)));
    }

    @Override
    public NDArray rdivi(NDArray b) {
        return array.change(x -> unwrap(b).div(x));
    }

    @Override
    public NDArray rmodi(NDArray b) {
        return array.change(x -> unwrap(b).mod(x));
    }

    @Override
    public NDArray rpowi(Number n) {
        return array.change(x -> NDArrays.pow(n, x));
    }

    @Override
    public NDArrayIndexer getIndexer(NDManager manager) {
        return new Indexer(manager);
    }

    @Override
    public NDArray where(NDArray condition, NDArray other) {
        dev.trainbridge.ndarray.NDArray given = unwrap(condition);
        dev.trainbridge.ndarray.types.Shape shape =
                Elementwise.broadcast("where", array.ours().getShape(), unwrap(other).getShape());
        // On MXNet a vector chooses whole rows. PyTorch takes one only beside another vector.
        boolean byRows =
                given.getShape().dimension() == 1
                        && (array.followsMxnet() || !condition.shapeEquals(array))
                        && shape.dimension() > 1
                        && given.size() == shape.head();
        return array.map(
                x ->
                        NDArrays.where(
                                byRows
                                        ? given.reshape(
                                                dev.trainbridge.ndarray.types.Shape.update(
                                                        Window.all(shape.dimension(), 1),
                                                        0,
                                                        given.size()))
                                        : given,
                                x,
                                array.operand(other)));
    }

    @Override
    public NDArray stack(NDList arrays, int axis) {
        dev.trainbridge.ndarray.NDList all = with(arrays);
        boolean alike =
                all.stream().allMatch(each -> each.getDataType() == all.head().getDataType());
        boolean areOnHost = all.stream().allMatch(each -> HostArray.of(each).isOnHost());
        if (axis == 0 && alike && areOnHost && !Dispatch.isDeferred()) {
            return array.result(Copies.stack(all, all.getManager()), typeWith(arrays, all.head()));
        }
        dev.trainbridge.ndarray.NDArray stacked = NDArrays.stack(all, axis);
        return array.result(stacked, typeWith(arrays, stacked));
    }

    @Override
    public NDArray concat(NDList arrays, int axis) {
        dev.trainbridge.ndarray.NDArray joined = NDArrays.concat(with(arrays), axis);
        return array.result(joined, typeWith(arrays, joined));
    }

    private dev.trainbridge.ndarray.NDList with(NDList others) {
        return new dev.trainbridge.ndarray.NDList(array.ours()).addAll(unwrap(others));
    }

    private DataType typeWith(NDList others, dev.trainbridge.ndarray.NDArray joined) {
        return others.stream().allMatch(other -> other.getDataType() == array.getDataType())
                ? array.getDataType()
                : Types.djls(joined.getDataType());
    }
}
