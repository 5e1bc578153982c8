package dev.trainbridge.training.loss;

import dev.trainbridge.internal.ops.Reductions;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;

/** Cross-entropy, averaged over every position but the class axis. */
public class SoftmaxCrossEntropyLoss extends Loss {
    private final float weight;
    private final int classAxis;
    private final boolean sparseLabel;
    private final boolean fromLogit;

    public SoftmaxCrossEntropyLoss() {
        this("SoftmaxCrossEntropyLoss");
    }

    /** Takes logits with the classes on the last axis, and class numbers of any type. */
    public SoftmaxCrossEntropyLoss(String name) {
        this(name, 1, -1, true, true);
    }

    /**
     * Makes the loss.
     *
     * @param sparseLabel whether labels are class numbers, and not a probability for each class
     * @param fromLogit whether predictions are logits, and not log-probabilities
     */
    public SoftmaxCrossEntropyLoss(
            String name, float weight, int classAxis, boolean sparseLabel, boolean fromLogit) {
        super(name);
        this.weight = weight;
        this.classAxis = classAxis;
        this.sparseLabel = sparseLabel;
        this.fromLogit = fromLogit;
    }

    @Override
    public NDArray evaluate(NDList labels, NDList predictions) {
        NDArray prediction = predictions.singletonOrThrow();
        if (fromLogit
                && sparseLabel
                && prediction.getShape().dimension() > 1
                && Shapes.axis(prediction.getShape(), classAxis)
                        == prediction.getShape().dimension() - 1) {
            long positions = prediction.getShape().slice(0, -1).size();
            return Reductions.averaged(
                            Reductions.crossEntropy(prediction, onlyLabel(labels)), positions)
                    .mul(weight);
        }
        NDArray logs = fromLogit ? prediction.logSoftmax(classAxis) : prediction;
        return logLikelihoods(logs, labels, classAxis, sparseLabel).mean().mul(-weight);
    }

    static NDArray logLikelihoods(NDArray logs, NDList labels, int classAxis, boolean sparseLabel) {
        return sparseLabel
                ? Reductions.pick(logs, onlyLabel(labels), classAxis)
                : logs.mul(targetFor(logs, labels)).sum(new int[] {classAxis});
    }
}
