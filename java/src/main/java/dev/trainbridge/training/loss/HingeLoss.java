package dev.trainbridge.training.loss;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.Activation;

/** The mean of {@code max(0, margin - label * prediction)}, for labels of -1 or 1. */
public class HingeLoss extends Loss {
    private final int margin;
    private final float weight;

    public HingeLoss() {
        this("HingeLoss");
    }

    public HingeLoss(String name) {
        this(name, 1, 1);
    }

    public HingeLoss(String name, int margin, float weight) {
        super(name);
        this.margin = margin;
        this.weight = weight;
    }

    @Override
    public NDArray evaluate(NDList labels, NDList predictions) {
        NDArray prediction = predictions.singletonOrThrow();
        return Activation.relu(prediction.mul(targetFor(prediction, labels)).neg().add(margin))
                .mean()
                .mul(weight);
    }
}
