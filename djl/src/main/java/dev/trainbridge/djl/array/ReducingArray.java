package dev.trainbridge.djl.array;

import static dev.trainbridge.djl.array.DjlManager.unwrap;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.ops.Functions;
import dev.trainbridge.internal.ops.Rearranging;
import dev.trainbridge.internal.ops.Reductions;
import java.util.function.UnaryOperator;

/** The part of {@link DjlArray} that computes along axes. */
abstract class ReducingArray extends ElementwiseArray {
    private static final int[] LAST = {-1};

    ReducingArray(
            DjlManager manager,
            Device device,
            dev.trainbridge.ndarray.NDArray values,
            DataType type) {
        super(manager, device, values, type);
    }

    /** DJL lets a scalar stand for a vector of one. */
    private NDArray along(UnaryOperator<dev.trainbridge.ndarray.NDArray> steps) {
        return map(x -> isScalar() ? steps.apply(x.reshape(1)).reshape() : steps.apply(x));
    }

    /** To DJL's engines, no axes are all of them. */
    private int[] orAll(int[] axes) {
        return axes.length == 0 ? Reductions.allAxes(ours()) : axes;
    }

    /** On PyTorch, the first of equal extremes along an axis takes all the gradient. */
    private boolean favoursFirst() {
        return Recording.isDifferentiating()
                && !followsMxnet()
                && Recording.current().needsGradient(ours());
    }

    private NDArray extreme(boolean greatest, int[] axes, boolean keepDims) {
        if (axes.length != 1 || !favoursFirst()) {
            return map(x -> greatest ? x.max(orAll(axes), keepDims) : x.min(orAll(axes), keepDims));
        }
        int axis = axes[0];
        return map(
                x -> {
                    dev.trainbridge.ndarray.NDArray picked =
                            Reductions.pick(x, greatest ? x.argMax(axis) : x.argMin(axis), axis);
                    return keepDims ? picked.expandDims(axis) : picked;
                });
    }

    @Override
    public NDArray max() {
        return map(x -> x.max());
    }

    @Override
    public NDArray max(int[] axes, boolean keepDims) {
        return extreme(true, axes, keepDims);
    }

    @Override
    public NDArray min() {
        return map(x -> x.min());
    }

    @Override
    public NDArray min(int[] axes, boolean keepDims) {
        return extreme(false, axes, keepDims);
    }

    @Override
    public NDArray sum() {
        // The sum of a scalar is that scalar, and takes no operation.
        boolean whole =
                isScalar() && (getDataType().isFloating() || getDataType() == DataType.INT64);
        return map(x -> whole ? x : x.sum());
    }

    @Override
    public NDArray sum(int[] axes, boolean keepDims) {
        return map(x -> x.sum(orAll(axes), keepDims));
    }

    @Override
    public NDArray prod() {
        return map(x -> x.prod());
    }

    @Override
    public NDArray prod(int[] axes, boolean keepDims) {
        return map(x -> x.prod(orAll(axes), keepDims));
    }

    @Override
    public NDArray mean() {
        return map(x -> x.mean());
    }

    @Override
    public NDArray mean(int[] axes, boolean keepDims) {
        return map(x -> x.mean(orAll(axes), keepDims));
    }

    @Override
    public NDArray norm(boolean keepDims) {
        return norm(2, new int[0], keepDims);
    }

    @Override
    public NDArray norm(int ord, int[] axes, boolean keepDims) {
        return map(x -> Functions.norm(x, ord, orAll(axes), keepDims));
    }

    @Override
    public NDArray normalize(double exponent, long dim, double eps) {
        return map(x -> x.normalize(exponent, dim, eps));
    }

    @Override
    public NDArray median() {
        return median(LAST);
    }

    @Override
    public NDArray median(int[] axes) {
        return along(x -> Functions.median(x, axes));
    }

    @Override
    public NDArray percentile(Number percentile) {
        return percentile(percentile, LAST);
    }

    @Override
    public NDArray percentile(Number percentile, int[] axes) {
        return along(x -> Functions.percentile(x, percentile.doubleValue(), axes));
    }

    @Override
    public NDArray trace(int offset, int axis1, int axis2) {
        return map(x -> Rearranging.diagonal(x, offset, axis1, axis2).sum(LAST));
    }

    @Override
    public NDArray cumSum() {
        return map(x -> (followsMxnet() || isScalar() || isEmpty() ? x.flatten() : x).cumSum(0));
    }

    @Override
    public NDArray cumSum(int axis) {
        return along(x -> x.cumSum(axis));
    }

    @Override
    public NDArray cumProd(int axis) {
        return cumProd(axis, getDataType().isFloating() ? getDataType() : DataType.INT64);
    }

    @Override
    public NDArray cumProd(int axis, DataType dataType) {
        return along(x -> Functions.cumProd(x.toType(Types.ours(dataType), false), axis));
    }

    @Override
    public NDArray diff(int n, int dim) {
        return map(x -> Functions.diff(x, n, dim));
    }

    @Override
    public NDArray softmax(int axis) {
        return along(x -> x.softmax(axis));
    }

    @Override
    public NDArray logSoftmax(int axis) {
        return along(x -> x.logSoftmax(axis));
    }

    @Override
    public NDArray argMax() {
        return map(x -> x.argMax());
    }

    @Override
    public NDArray argMax(int axis) {
        NDArray result = along(x -> x.argMax(axis));
        if (result.size() == size()) {
            Pitfalls.noteArgMaxOfOne();
        }
        return result;
    }

    @Override
    public NDArray argMin() {
        return map(x -> x.argMin());
    }

    @Override
    public NDArray argMin(int axis) {
        return along(x -> x.argMin(axis));
    }

    @Override
    public NDArray argSort(int axis, boolean ascending) {
        return ascending || followsMxnet()
                ? along(x -> x.argSort(axis, ascending))
                : along(x -> x.argSort(axis, true).flip(axis));
    }

    @Override
    public NDArray sort() {
        return sort(-1);
    }

    @Override
    public NDArray sort(int axis) {
        return along(x -> x.sort(axis));
    }

    @Override
    public NDList topK(int k, int axis, boolean largest, boolean sorted) {
        return results(ours().topK(k, axis, largest, sorted));
    }

    @Override
    public NDList unique(Integer dim, boolean sorted, boolean returnInverse, boolean returnCounts) {
        dev.trainbridge.ndarray.NDList found =
                dim == null
                        ? Rearranging.unique(ours().flatten(), 0)
                        : Rearranging.unique(ours(), dim);
        dev.trainbridge.ndarray.NDArray places =
                dim == null ? found.get(1).reshape(ours().getShape()) : found.get(1);
        return new NDList(
                result(found.head(), getDataType()),
                returnInverse ? result(places) : getManager().create(new long[0]),
                returnCounts ? result(found.get(2)) : getManager().create(new long[0]));
    }

    @Override
    public NDArray nonzero() {
        return result(Rearranging.nonzero(ours()));
    }

    @Override
    public NDArray dot(NDArray other) {
        return map(x -> x.dot(unwrap(other)));
    }

    @Override
    public NDArray matMul(NDArray other) {
        return map(x -> x.matMul(unwrap(other)));
    }

    @Override
    public NDArray batchMatMul(NDArray other) {
        return matMul(other);
    }

    @Override
    public NDArray batchDot(NDArray other) {
        return matMul(other);
    }

    @Override
    public NDArray inverse() {
        return map(Functions::inverse);
    }
}
