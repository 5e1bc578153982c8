package dev.trainbridge.nn;

import dev.trainbridge.internal.array.Elementwise;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;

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
}
