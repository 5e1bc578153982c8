package dev.trainbridge.djl.array;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.types.DataType;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Functions;
import java.util.function.UnaryOperator;

/** The part of {@link DjlArray} that treats each element by itself. */
abstract class ElementwiseArray extends ManagedArray {
    ElementwiseArray(
            DjlManager manager,
            Device device,
            dev.trainbridge.ndarray.NDArray values,
            DataType type) {
        super(manager, device, values, type);
    }

    /** Returns the other operand. As in DJL, a scalar of this array's kind does not widen it. */
    final dev.trainbridge.ndarray.NDArray operand(NDArray other) {
        dev.trainbridge.ndarray.NDArray y = DjlManager.unwrap(other);
        dev.trainbridge.ndarray.types.DataType own = ours().getDataType();
        boolean gives =
                own == dev.trainbridge.ndarray.types.DataType.FLOAT32
                                && y.getDataType().isFloating()
                        || own == dev.trainbridge.ndarray.types.DataType.INT32
                                && y.getDataType().isInteger();
        return gives && y.getShape().isScalar() && !isScalar() ? y.toType(own, false) : y;
    }

    private NDArray real(String operation) {
        return map(x -> Elementwise.real(operation, x));
    }

    private NDArray whole(UnaryOperator<dev.trainbridge.ndarray.NDArray> rounding) {
        return map(x -> x.getDataType().isFloating() ? rounding.apply(x) : x);
    }

    @Override
    public NDArray eq(Number n) {
        return map(x -> x.eq(n));
    }

    @Override
    public NDArray eq(NDArray other) {
        return map(x -> x.eq(operand(other)));
    }

    @Override
    public NDArray neq(Number n) {
        return map(x -> x.neq(n));
    }

    @Override
    public NDArray neq(NDArray other) {
        return map(x -> x.neq(operand(other)));
    }

    @Override
    public NDArray gt(Number n) {
        return map(x -> x.gt(n));
    }

    @Override
    public NDArray gt(NDArray other) {
        return map(x -> x.gt(operand(other)));
    }

    @Override
    public NDArray gte(Number n) {
        return map(x -> x.gte(n));
    }

    @Override
    public NDArray gte(NDArray other) {
        return map(x -> x.gte(operand(other)));
    }

    @Override
    public NDArray lt(Number n) {
        return map(x -> x.lt(n));
    }

    @Override
    public NDArray lt(NDArray other) {
        return map(x -> x.lt(operand(other)));
    }

    @Override
    public NDArray lte(Number n) {
        return map(x -> x.lte(n));
    }

    @Override
    public NDArray lte(NDArray other) {
        return map(x -> x.lte(operand(other)));
    }

    @Override
    public NDArray add(Number n) {
        return map(x -> x.add(n));
    }

    @Override
    public NDArray add(NDArray other) {
        return map(x -> x.add(operand(other)));
    }

    @Override
    public NDArray sub(Number n) {
        return map(x -> x.sub(n));
    }

    @Override
    public NDArray sub(NDArray other) {
        return map(x -> x.sub(operand(other)));
    }

    @Override
    public NDArray mul(Number n) {
        return map(x -> x.mul(n));
    }

    @Override
    public NDArray mul(NDArray other) {
        return map(x -> x.mul(operand(other)));
    }

    @Override
    public NDArray div(Number n) {
        return map(x -> x.div(n));
    }

    @Override
    public NDArray div(NDArray other) {
        return map(x -> x.div(operand(other)));
    }

    @Override
    public NDArray mod(Number n) {
        return map(x -> x.mod(n));
    }

    @Override
    public NDArray mod(NDArray other) {
        return map(x -> x.mod(operand(other)));
    }

    @Override
    public NDArray pow(Number n) {
        return map(x -> x.pow(n));
    }

    @Override
    public NDArray pow(NDArray other) {
        return map(x -> x.pow(operand(other)));
    }

    @Override
    public NDArray maximum(Number n) {
        return map(x -> x.maximum(n));
    }

    @Override
    public NDArray maximum(NDArray other) {
        return map(x -> x.maximum(operand(other)));
    }

    @Override
    public NDArray minimum(Number n) {
        return map(x -> x.minimum(n));
    }

    @Override
    public NDArray minimum(NDArray other) {
        return map(x -> x.minimum(operand(other)));
    }

    @Override
    public NDArray clip(Number min, Number max) {
        return map(x -> x.clip(min, max).toType(x.getDataType(), false));
    }

    @Override
    public NDArray xlogy(NDArray other) {
        return map(x -> Functions.xlogy(x, operand(other)));
    }

    @Override
    public NDArray atan2(NDArray other) {
        return map(x -> Functions.atan2(x, operand(other)));
    }

    @Override
    public NDArray addi(Number n) {
        return change(x -> x.add(n));
    }

    @Override
    public NDArray addi(NDArray other) {
        return change(x -> x.add(operand(other)));
    }

    @Override
    public NDArray subi(Number n) {
        return change(x -> x.sub(n));
    }

    @Override
    public NDArray subi(NDArray other) {
        return change(x -> x.sub(operand(other)));
    }

    @Override
    public NDArray muli(Number n) {
        return change(x -> x.mul(n));
    }

    @Override
    public NDArray muli(NDArray other) {
        return change(x -> x.mul(operand(other)));
    }

    @Override
    public NDArray divi(Number n) {
        return change(x -> x.div(n));
    }

    @Override
    public NDArray divi(NDArray other) {
        return change(x -> x.div(operand(other)));
    }

    @Override
    public NDArray modi(Number n) {
        return change(x -> x.mod(n));
    }

    @Override
    public NDArray modi(NDArray other) {
        return change(x -> x.mod(operand(other)));
    }

    @Override
    public NDArray powi(Number n) {
        return change(x -> x.pow(n));
    }

    @Override
    public NDArray powi(NDArray other) {
        return change(x -> x.pow(operand(other)));
    }

    @Override
    public NDArray signi() {
        return change(x -> x.sign());
    }

    @Override
    public NDArray negi() {
        return change(x -> x.neg());
    }

    @Override
    public NDArray sign() {
        return map(x -> x.sign());
    }

    @Override
    public NDArray neg() {
        return map(x -> x.neg());
    }

    @Override
    public NDArray abs() {
        return map(x -> x.abs());
    }

    @Override
    public NDArray square() {
        return map(x -> x.square());
    }

    @Override
    public NDArray cbrt() {
        return map(Functions::cbrt);
    }

    @Override
    public NDArray floor() {
        return whole(x -> x.floor());
    }

    @Override
    public NDArray ceil() {
        return whole(x -> x.ceil());
    }

    @Override
    public NDArray round() {
        return whole(x -> x.round());
    }

    @Override
    public NDArray trunc() {
        return whole(Functions::trunc);
    }

    @Override
    public NDArray log10() {
        return map(x -> x.log10());
    }

    @Override
    public NDArray log2() {
        return map(x -> x.log2());
    }

    @Override
    public NDArray toDegrees() {
        return map(x -> x.mul(180 / Math.PI));
    }

    @Override
    public NDArray toRadians() {
        return map(x -> x.mul(Math.PI / 180));
    }

    @Override
    public NDArray sqrt() {
        return real("sqrt");
    }

    @Override
    public NDArray exp() {
        return real("exp");
    }

    @Override
    public NDArray log() {
        NDArray result = real("log");
        Pitfalls.noteLog(result);
        return result;
    }

    @Override
    public NDArray gammaln() {
        return real("lgamma");
    }

    @Override
    public NDArray erf() {
        return real("erf");
    }

    @Override
    public NDArray erfinv() {
        return real("erfinv");
    }

    @Override
    public NDArray sin() {
        return real("sin");
    }

    @Override
    public NDArray cos() {
        return real("cos");
    }

    @Override
    public NDArray tan() {
        return real("tan");
    }

    @Override
    public NDArray asin() {
        return real("asin");
    }

    @Override
    public NDArray acos() {
        return real("acos");
    }

    @Override
    public NDArray atan() {
        return real("atan");
    }

    @Override
    public NDArray sinh() {
        return real("sinh");
    }

    @Override
    public NDArray cosh() {
        return real("cosh");
    }

    @Override
    public NDArray tanh() {
        return real("tanh");
    }

    @Override
    public NDArray asinh() {
        return real("asinh");
    }

    @Override
    public NDArray acosh() {
        return real("acosh");
    }

    @Override
    public NDArray atanh() {
        return real("atanh");
    }

    @Override
    public NDArray isNaN() {
        return map(x -> x.isNaN());
    }

    @Override
    public NDArray isInfinite() {
        return map(x -> x.abs().eq(Double.POSITIVE_INFINITY));
    }

    @Override
    public NDArray logicalAnd(NDArray other) {
        return map(x -> x.logicalAnd(operand(other)));
    }

    @Override
    public NDArray logicalOr(NDArray other) {
        return map(x -> x.logicalOr(operand(other)));
    }

    @Override
    public NDArray logicalXor(NDArray other) {
        return map(x -> x.logicalXor(operand(other)));
    }

    @Override
    public NDArray logicalNot() {
        return map(x -> x.logicalNot());
    }

    @Override
    public NDArray oneHot(int depth, float onValue, float offValue, DataType dataType) {
        return map(x ->
                        onValue == 1 && offValue == 0
                                ? x.oneHot(depth)
                                : x.oneHot(
                                        depth,
                                        onValue,
                                        offValue,
                                        dev.trainbridge.ndarray.types.DataType.FLOAT32))
                .toType(dataType, false);
    }
}
