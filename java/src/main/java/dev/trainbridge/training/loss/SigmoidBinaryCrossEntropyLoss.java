package dev.trainbridge.training.loss;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.Activation;

/** Binary cross-entropy, averaged over all elements, for labels from 0 to 1. */
public class SigmoidBinaryCrossEntropyLoss extends Loss {
    private static final double FLOOR = 1e-12;

    private final float weight;
    private final boolean fromSigmoid;

    public SigmoidBinaryCrossEntropyLoss() {
        this("SigmoidBinaryCrossEntropyLoss");
    }

    /** Takes logits. */
    public SigmoidBinaryCrossEntropyLoss(String name) {
        this(name, 1, false);
    }

    /** Takes probabilities if {@code fromSigmoid}, and else logits. */
    public SigmoidBinaryCrossEntropyLoss(String name, float weight, boolean fromSigmoid) {
        super(name);
        this.weight = weight;
        this.fromSigmoid = fromSigmoid;
    }

    @Override
    public NDArray evaluate(NDList labels, NDList predictions) {
        NDArray p = predictions.singletonOrThrow();
        NDArray y = targetFor(p, labels);
        if (fromSigmoid) {
            NDArray whenFalse = p.neg().add(1).add(FLOOR).log();
            return y.mul(p.add(FLOOR).log()).add(y.neg().add(1).mul(whenFalse)).mean().mul(-weight);
        }
        return Activation.softPlus(p).sub(p.mul(y)).mean().mul(weight);
    }
}
