package dev.trainbridge.nn;

import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Functions;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.core.Prelu;

/** Activation functions: on an array, on a list of one array, and as a block. */
public final class Activation {
    private Activation() {}

    public static NDArray relu(NDArray array) {
        return Elementwise.real("relu", array);
    }

    public static NDList relu(NDList arrays) {
        return new NDList(relu(arrays.singletonOrThrow()));
    }

    public static Block reluBlock() {
        return new LambdaBlock(Activation::relu, "relu");
    }

    public static NDArray sigmoid(NDArray array) {
        return Elementwise.real("sigmoid", array);
    }

    public static NDList sigmoid(NDList arrays) {
        return new NDList(sigmoid(arrays.singletonOrThrow()));
    }

    public static Block sigmoidBlock() {
        return new LambdaBlock(Activation::sigmoid, "sigmoid");
    }

    public static NDArray relu6(NDArray array) {
        return array.clip(0, 6);
    }

    public static NDList relu6(NDList arrays) {
        return new NDList(relu6(arrays.singletonOrThrow()));
    }

    public static Block relu6Block() {
        return new LambdaBlock(Activation::relu6, "relu6");
    }

    public static NDArray tanh(NDArray array) {
        return array.tanh();
    }

    public static NDList tanh(NDList arrays) {
        return new NDList(tanh(arrays.singletonOrThrow()));
    }

    public static Block tanhBlock() {
        return new LambdaBlock(Activation::tanh, "tanh");
    }

    public static NDArray softPlus(NDArray array) {
        return Elementwise.real("softplus", array);
    }

    public static NDList softPlus(NDList arrays) {
        return new NDList(softPlus(arrays.singletonOrThrow()));
    }

    public static Block softPlusBlock() {
        return new LambdaBlock(Activation::softPlus, "softPlus");
    }

    public static NDArray softSign(NDArray array) {
        return array.div(array.abs().add(1));
    }

    public static NDList softSign(NDList arrays) {
        return new NDList(softSign(arrays.singletonOrThrow()));
    }

    public static Block softSignBlock() {
        return new LambdaBlock(Activation::softSign, "softSign");
    }

    public static NDArray leakyRelu(NDArray array, float alpha) {
        return NDArrays.where(array.gt(0), array, array.mul(alpha));
    }

    public static NDList leakyRelu(NDList arrays, float alpha) {
        return new NDList(leakyRelu(arrays.singletonOrThrow(), alpha));
    }

    public static Block leakyReluBlock(float alpha) {
        return new LambdaBlock(arrays -> leakyRelu(arrays, alpha), "leakyRelu");
    }

    public static NDArray elu(NDArray array, float alpha) {
        NDArray below = Functions.atMost(array, 0).exp().sub(1).mul(alpha);
        return NDArrays.where(array.gt(0), array, below);
    }

    public static NDList elu(NDList arrays, float alpha) {
        return new NDList(elu(arrays.singletonOrThrow(), alpha));
    }

    public static Block eluBlock(float alpha) {
        return new LambdaBlock(arrays -> elu(arrays, alpha), "elu");
    }

    public static NDArray selu(NDArray array) {
        return elu(array, 1.6732632f).mul(1.050701f);
    }

    public static NDList selu(NDList arrays) {
        return new NDList(selu(arrays.singletonOrThrow()));
    }

    public static Block seluBlock() {
        return new LambdaBlock(Activation::selu, "selu");
    }

    public static NDArray gelu(NDArray array) {
        return array.mul(array.mul(Math.sqrt(0.5)).erf().add(1)).mul(0.5);
    }

    public static NDList gelu(NDList arrays) {
        return new NDList(gelu(arrays.singletonOrThrow()));
    }

    public static Block geluBlock() {
        return new LambdaBlock(Activation::gelu, "gelu");
    }

    public static NDArray swish(NDArray array, float beta) {
        return array.mul(sigmoid(array.mul(beta)));
    }

    public static NDList swish(NDList arrays, float beta) {
        return new NDList(swish(arrays.singletonOrThrow(), beta));
    }

    public static Block swishBlock(float beta) {
        return new LambdaBlock(arrays -> swish(arrays, beta), "swish");
    }

    /** DJL's mish, {@code x * tanh(log2(1 + exp(x)))}. The paper's has the natural logarithm. */
    public static NDArray mish(NDArray array) {
        return array.mul(softPlus(array).div(Math.log(2)).tanh());
    }

    public static NDList mish(NDList arrays) {
        return new NDList(mish(arrays.singletonOrThrow()));
    }

    public static Block mishBlock() {
        return new LambdaBlock(Activation::mish, "mish");
    }

    public static Block preluBlock() {
        return new Prelu();
    }
}
