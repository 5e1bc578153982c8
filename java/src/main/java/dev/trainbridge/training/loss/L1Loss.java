package dev.trainbridge.training.loss;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;

/** The mean over all elements of the absolute error, times a weight. */
public class L1Loss extends Loss {
    private final float weight;

    public L1Loss() {
        this("L1Loss");
    }

    public L1Loss(String name) {
        this(name, 1);
    }

    public L1Loss(String name, float weight) {
        super(name);
        this.weight = weight;
    }

    @Override
    public NDArray evaluate(NDList labels, NDList predictions) {
        NDArray prediction = predictions.singletonOrThrow();
        return prediction.sub(targetFor(prediction, labels)).abs().mean().mul(weight);
    }
}
