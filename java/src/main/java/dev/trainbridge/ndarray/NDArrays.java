package dev.trainbridge.ndarray;

import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Shapes;
import java.util.stream.Stream;

/** Operations that take several arrays, or a number first. */
public final class NDArrays {
    private NDArrays() {}

    /** Takes from the first array where the condition holds, and from the second elsewhere. */
    public static NDArray where(NDArray condition, NDArray a, NDArray b) {
        return Elementwise.where(condition, a, b);
    }

    public static NDArray concat(NDList arrays) {
        return concat(arrays, 0);
    }

    public static NDArray concat(NDList arrays, int axis) {
        return Shapes.concat(arrays, axis);
    }

    public static NDArray stack(NDList arrays) {
        return stack(arrays, 0);
    }

    public static NDArray stack(NDList arrays, int axis) {
        return Elementwise.fused(
                arrays,
                all ->
                        concat(
                                new NDList(
                                        all.stream().map(array -> array.expandDims(axis)).toList()),
                                axis));
    }

    public static NDArray add(NDArray... arrays) {
        return Stream.of(arrays).reduce(NDArray::add).orElseThrow();
    }

    public static NDArray mul(NDArray... arrays) {
        return Stream.of(arrays).reduce(NDArray::mul).orElseThrow();
    }

    public static NDArray matMul(NDArray a, NDArray b) {
        return a.matMul(b);
    }

    public static NDArray dot(NDArray a, NDArray b) {
        return a.dot(b);
    }

    public static NDArray add(NDArray a, Number n) {
        return a.add(n);
    }

    public static NDArray add(Number n, NDArray a) {
        return a.add(n);
    }

    public static NDArray sub(NDArray a, Number n) {
        return a.sub(n);
    }

    public static NDArray sub(Number n, NDArray a) {
        return Elementwise.scalarLike(a, n).sub(a).toType(Elementwise.commonType(a, n), false);
    }

    public static NDArray sub(NDArray a, NDArray b) {
        return a.sub(b);
    }

    public static NDArray mul(NDArray a, Number n) {
        return a.mul(n);
    }

    public static NDArray mul(Number n, NDArray a) {
        return a.mul(n);
    }

    public static NDArray div(NDArray a, Number n) {
        return a.div(n);
    }

    public static NDArray div(Number n, NDArray a) {
        return Elementwise.scalarLike(a, n).div(a);
    }

    public static NDArray div(NDArray a, NDArray b) {
        return a.div(b);
    }

    public static NDArray mod(NDArray a, Number n) {
        return a.mod(n);
    }

    public static NDArray mod(Number n, NDArray a) {
        return Elementwise.scalarLike(a, n).mod(a);
    }

    public static NDArray mod(NDArray a, NDArray b) {
        return a.mod(b);
    }

    public static NDArray pow(NDArray a, Number n) {
        return a.pow(n);
    }

    public static NDArray pow(Number n, NDArray a) {
        return Elementwise.scalarLike(a, n).pow(a);
    }

    public static NDArray pow(NDArray a, NDArray b) {
        return a.pow(b);
    }

    public static NDArray maximum(NDArray a, Number n) {
        return a.maximum(n);
    }

    public static NDArray maximum(Number n, NDArray a) {
        return a.maximum(n);
    }

    public static NDArray maximum(NDArray a, NDArray b) {
        return a.maximum(b);
    }

    public static NDArray minimum(NDArray a, Number n) {
        return a.minimum(n);
    }

    public static NDArray minimum(Number n, NDArray a) {
        return a.minimum(n);
    }

    public static NDArray minimum(NDArray a, NDArray b) {
        return a.minimum(b);
    }

    public static NDArray eq(NDArray a, Number n) {
        return a.eq(n);
    }

    public static NDArray eq(Number n, NDArray a) {
        return a.eq(n);
    }

    public static NDArray eq(NDArray a, NDArray b) {
        return a.eq(b);
    }

    public static NDArray neq(NDArray a, Number n) {
        return a.neq(n);
    }

    public static NDArray neq(Number n, NDArray a) {
        return a.neq(n);
    }

    public static NDArray neq(NDArray a, NDArray b) {
        return a.neq(b);
    }

    public static NDArray gt(NDArray a, Number n) {
        return a.gt(n);
    }

    public static NDArray gt(Number n, NDArray a) {
        return a.lt(n);
    }

    public static NDArray gt(NDArray a, NDArray b) {
        return a.gt(b);
    }

    public static NDArray gte(NDArray a, Number n) {
        return a.gte(n);
    }

    public static NDArray gte(Number n, NDArray a) {
        return a.lte(n);
    }

    public static NDArray gte(NDArray a, NDArray b) {
        return a.gte(b);
    }

    public static NDArray lt(NDArray a, Number n) {
        return a.lt(n);
    }

    public static NDArray lt(Number n, NDArray a) {
        return a.gt(n);
    }

    public static NDArray lt(NDArray a, NDArray b) {
        return a.lt(b);
    }

    public static NDArray lte(NDArray a, Number n) {
        return a.lte(n);
    }

    public static NDArray lte(Number n, NDArray a) {
        return a.gte(n);
    }

    public static NDArray lte(NDArray a, NDArray b) {
        return a.lte(b);
    }
}
