package dev.trainbridge.training.loss;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;

/** The mean over all elements of the squared error, times a weight that is a half by default. */
public class L2Loss extends Loss {
    private final float weight;

    public L2Loss() {
        this("L2Loss");
    }

    public L2Loss(String name) {
        this(name, 0.5f);
    }

    public L2Loss(String name, float weight) {
        super(name);
        this.weight = weight;
    }

    @Override
    public NDArray evaluate(NDList labels, NDList predictions) {
        NDArray prediction = predictions.singletonOrThrow();
        return prediction.sub(targetFor(prediction, labels)).square().mean().mul(weight);
    }
}
