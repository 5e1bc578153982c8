package dev.trainbridge.djl.array;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.types.DataType;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Functions;

/** The part of {@link DjlArray} that treats each element by itself. */
abstract class ElementwiseArray extends ManagedArray {
    ElementwiseArray(
            DjlManager manager,
            Device device,
            dev.trainbridge.ndarray.NDArray values,
            DataType type) {
        super(manager, device, values, type);
    }

    /** Returns the other operand. */
    final dev.trainbridge.ndarray.NDArray operand(NDArray other) {
        return narrowed(DjlManager.unwrap(other), ours());
    }

    /** Returns this array as the first operand. */
    private dev.trainbridge.ndarray.NDArray beside(NDArray other) {
        return narrowed(ours(), DjlManager.unwrap(other));
    }

    /** On DJL's PyTorch engine, integers and a double give doubles. */
    final dev.trainbridge.ndarray.NDArray beside(Number n) {
        boolean widens = n instanceof Double && !getDataType().isFloating() && !followsMxnet();
        return widens ? ours().toType(Types.ours(DataType.FLOAT64), false) : ours();
    }

    /** As in DJL, a scalar does not widen an array of its kind. */
    private static dev.trainbridge.ndarray.NDArray narrowed(
            dev.trainbridge.ndarray.NDArray x, dev.trainbridge.ndarray.NDArray other) {
        dev.trainbridge.ndarray.types.DataType type = other.getDataType();
        boolean gives =
                type == dev.trainbridge.ndarray.types.DataType.FLOAT32
                                && x.getDataType().isFloating()
                        || type == dev.trainbridge.ndarray.types.DataType.INT32
                                && x.getDataType().isInteger();
        return gives && x.getShape().isScalar() && !other.getShape().isScalar()
                ? x.toType(type, false)
                : x;
    }

    private NDArray real(String operation) {
        return map(x -> Elementwise.real(operation, x));
    }

    @Override
    public NDArray eq(Number n) {
        return map(x -> x.eq(n));
    }

    @Override
    public NDArray eq(NDArray other) {
        return map(x -> beside(other).eq(operand(other)));
    }

    @Override
    public NDArray neq(Number n) {
        return map(x -> x.neq(n));
    }

    @Override
    public NDArray neq(NDArray other) {
        return map(x -> beside(other).neq(operand(other)));
    }

    @Override
    public NDArray gt(Number n) {
        return map(x -> x.gt(n));
    }

    @Override
    public NDArray gt(NDArray other) {
        return map(x -> beside(other).gt(operand(other)));
    }

    @Override
    public NDArray gte(Number n) {
        return map(x -> x.gte(n));
    }

    @Override
    public NDArray gte(NDArray other) {
        return map(x -> beside(other).gte(operand(other)));
    }

    @Override
    public NDArray lt(Number n) {
        return map(x -> x.lt(n));
    }

    @Override
    public NDArray lt(NDArray other) {
        return map(x -> beside(other).lt(operand(other)));
    }

    @Override
    public NDArray lte(Number n) {
        return map(x -> x.lte(n));
    }

    @Override
    public NDArray lte(NDArray other) {
        return map(x -> beside(other).lte(operand(other)));
    }

    @Override
    public NDArray add(Number n) {
        return map(x -> beside(n).add(n));
    }

    @Override
    public NDArray add(NDArray other) {
        return map(x -> beside(other).add(operand(other)));
    }

    @Override
    public NDArray sub(Number n) {
        return map(x -> beside(n).sub(n));
    }

    @Override
    public NDArray sub(NDArray other) {
        return map(x -> beside(other).sub(operand(other)));
    }

    @Override
    public NDArray mul(Number n) {
        return map(x -> beside(n).mul(n));
    }

    @Override
    public NDArray mul(NDArray other) {
        return map(x -> beside(other).mul(operand(other)));
    }

    @Override
    public NDArray div(Number n) {
        return map(x -> beside(n).div(n));
    }

    @Override
    public NDArray div(NDArray other) {
        return map(x -> beside(other).div(operand(other)));
    }

    @Override
    public NDArray mod(Number n) {
        return map(x -> beside(n).mod(n));
    }

    @Override
    public NDArray mod(NDArray other) {
        return map(x -> beside(other).mod(operand(other)));
    }

    @Override
    public NDArray pow(Number n) {
        return map(x -> beside(n).pow(n));
    }

    @Override
    public NDArray pow(NDArray other) {
        return map(x -> beside(other).pow(operand(other)));
    }

    @Override
    public NDArray maximum(Number n) {
        return map(x -> beside(n).maximum(n));
    }

    @Override
    public NDArray maximum(NDArray other) {
        return map(x -> beside(other).maximum(operand(other)));
    }

    @Override
    public NDArray minimum(Number n) {
        return map(x -> beside(n).minimum(n));
    }

    @Override
    public NDArray minimum(NDArray other) {
        return map(x -> beside(other).minimum(operand(other)));
    }

    @Override
    public NDArray clip(Number min, Number max) {
        return followsMxnet()
                ? map(x -> x.clip(min, max).toType(x.getDataType(), false))
                : map(x -> x.clip(min, max));
    }

    @Override
    public NDArray xlogy(NDArray other) {
        return map(x -> Functions.xlogy(beside(other), operand(other)));
    }

    @Override
    public NDArray atan2(NDArray other) {
        return map(x -> Functions.atan2(beside(other), operand(other)));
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
        return map(x -> x.floor());
    }

    @Override
    public NDArray ceil() {
        return map(x -> x.ceil());
    }

    @Override
    public NDArray round() {
        return map(followsMxnet() ? Functions::round : Functions::roundToEven);
    }

    @Override
    public NDArray trunc() {
        return map(Functions::trunc);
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
        return map(x -> beside(Math.PI).mul(180 / Math.PI));
    }

    @Override
    public NDArray toRadians() {
        return map(x -> beside(Math.PI).mul(Math.PI / 180));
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
        return map(x -> Elementwise.asReal(x).abs().eq(Double.POSITIVE_INFINITY));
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
        // To DJL's PyTorch engine, -1 asks for as many classes as the labels have.
        int classes = depth == -1 ? ours().max().getInt() + 1 : depth;
        NDArray made =
                map(
                        x -> {
                            dev.trainbridge.ndarray.NDArray labels =
                                    x.toType(Types.ours(DataType.INT64), false);
                            return onValue == 1 && offValue == 0
                                    ? labels.oneHot(classes)
                                    : labels.oneHot(
                                            classes,
                                            onValue,
                                            offValue,
                                            Types.ours(DataType.FLOAT32));
                        });
        return made.toType(dataType, false);
    }
}
