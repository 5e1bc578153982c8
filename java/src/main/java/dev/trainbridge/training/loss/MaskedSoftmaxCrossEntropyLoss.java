package dev.trainbridge.training.loss;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;

/**
 * Cross-entropy over sequences, of which the second array of labels gives the lengths. It returns
 * each row's mean over all the time steps, with the padding as zero, and training sums the rows.
 */
public class MaskedSoftmaxCrossEntropyLoss extends Loss {
    private final float weight;
    private final int classAxis;
    private final boolean sparseLabel;
    private final boolean fromLogit;

    public MaskedSoftmaxCrossEntropyLoss() {
        this("MaskedSoftmaxCrossEntropyLoss");
    }

    /** Takes logits with the classes on the last axis, and class numbers. */
    public MaskedSoftmaxCrossEntropyLoss(String name) {
        this(name, 1, -1, true, false);
    }

    /**
     * Makes the loss.
     *
     * @param sparseLabel whether labels are class numbers, and not a probability for each class
     * @param fromLogit whether predictions are log-probabilities already. As in DJL, that is the
     *     opposite of what it means to {@link SoftmaxCrossEntropyLoss}
     */
    public MaskedSoftmaxCrossEntropyLoss(
            String name, float weight, int classAxis, boolean sparseLabel, boolean fromLogit) {
        super(name);
        this.weight = weight;
        this.classAxis = classAxis;
        this.sparseLabel = sparseLabel;
        this.fromLogit = fromLogit;
    }

    @Override
    public NDArray evaluate(NDList labels, NDList predictions) {
        if (labels.size() != 2) {
            throw new DataException(
                    "This loss needs two arrays of labels, and the batch has "
                            + labels.size()
                            + ". Give it the classes, and then each row's length.");
        }
        NDArray prediction = predictions.singletonOrThrow();
        NDArray logs = fromLogit ? prediction : prediction.logSoftmax(classAxis);
        NDArray terms =
                SoftmaxCrossEntropyLoss.logLikelihoods(
                        logs, labels.subNDList(0, 1), classAxis, sparseLabel);
        return terms.sequenceMask(labels.get(1)).expandDims(-1).mean(new int[] {1}).mul(-weight);
    }
}
