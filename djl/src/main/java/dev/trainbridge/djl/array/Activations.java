package dev.trainbridge.djl.array;

import ai.djl.ndarray.NDArray;
import dev.trainbridge.nn.Activation;

/** The part of {@link DjlArrayEx} for activations that have no weights. */
abstract class Activations extends ImageOperations {
    Activations(DjlArray array) {
        super(array);
    }

    @Override
    public NDArray relu() {
        return array.getDataType().isFloating() ? array.map(Activation::relu) : array.maximum(0);
    }

    @Override
    public NDArray sigmoid() {
        return array.map(Activation::sigmoid);
    }

    @Override
    public NDArray tanh() {
        return array.tanh();
    }

    @Override
    public NDArray softPlus() {
        return array.map(Activation::softPlus);
    }

    @Override
    public NDArray softSign() {
        return array.map(Activation::softSign);
    }

    @Override
    public NDArray leakyRelu(float alpha) {
        return array.map(x -> Activation.leakyRelu(x, alpha));
    }

    @Override
    public NDArray elu(float alpha) {
        return array.map(x -> Activation.elu(x, alpha));
    }

    @Override
    public NDArray selu() {
        return array.map(Activation::selu);
    }

    @Override
    public NDArray gelu() {
        return array.map(Activation::gelu);
    }

    @Override
    public NDArray mish() {
        return array.map(Activation::mish);
    }
}
