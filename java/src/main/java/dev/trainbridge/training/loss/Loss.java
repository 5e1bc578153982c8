package dev.trainbridge.training.loss;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.training.evaluator.Evaluator;

/**
 * What training minimizes.
 *
 * <p>It sees the whole batch, so any loss gives the update of one device. Several batches in one
 * step add up if it is a sum, and act as one large batch if it is one mean. Any other loss is
 * weighed by its rows.
 */
public abstract class Loss extends Evaluator {
    public Loss(String name) {
        super(name);
    }

    public static L2Loss l2Loss() {
        return new L2Loss();
    }

    public static L2Loss l2Loss(String name) {
        return new L2Loss(name);
    }

    public static L2Loss l2Loss(String name, float weight) {
        return new L2Loss(name, weight);
    }

    public static SoftmaxCrossEntropyLoss softmaxCrossEntropyLoss() {
        return new SoftmaxCrossEntropyLoss();
    }

    public static SoftmaxCrossEntropyLoss softmaxCrossEntropyLoss(String name) {
        return new SoftmaxCrossEntropyLoss(name);
    }

    public static SoftmaxCrossEntropyLoss softmaxCrossEntropyLoss(
            String name, float weight, int classAxis, boolean sparseLabel, boolean fromLogit) {
        return new SoftmaxCrossEntropyLoss(name, weight, classAxis, sparseLabel, fromLogit);
    }

    public static MaskedSoftmaxCrossEntropyLoss maskedSoftmaxCrossEntropyLoss() {
        return new MaskedSoftmaxCrossEntropyLoss();
    }

    public static MaskedSoftmaxCrossEntropyLoss maskedSoftmaxCrossEntropyLoss(String name) {
        return new MaskedSoftmaxCrossEntropyLoss(name);
    }

    public static MaskedSoftmaxCrossEntropyLoss maskedSoftmaxCrossEntropyLoss(
            String name, float weight, int classAxis, boolean sparseLabel, boolean fromLogit) {
        return new MaskedSoftmaxCrossEntropyLoss(name, weight, classAxis, sparseLabel, fromLogit);
    }

    public static L1Loss l1Loss() {
        return new L1Loss();
    }

    public static L1Loss l1Loss(String name) {
        return new L1Loss(name);
    }

    public static L1Loss l1Loss(String name, float weight) {
        return new L1Loss(name, weight);
    }

    public static HingeLoss hingeLoss() {
        return new HingeLoss();
    }

    public static HingeLoss hingeLoss(String name) {
        return new HingeLoss(name);
    }

    public static HingeLoss hingeLoss(String name, int margin, float weight) {
        return new HingeLoss(name, margin, weight);
    }

    public static SigmoidBinaryCrossEntropyLoss sigmoidBinaryCrossEntropyLoss() {
        return new SigmoidBinaryCrossEntropyLoss();
    }

    public static SigmoidBinaryCrossEntropyLoss sigmoidBinaryCrossEntropyLoss(String name) {
        return new SigmoidBinaryCrossEntropyLoss(name);
    }

    public static SigmoidBinaryCrossEntropyLoss sigmoidBinaryCrossEntropyLoss(
            String name, float weight, boolean fromSigmoid) {
        return new SigmoidBinaryCrossEntropyLoss(name, weight, fromSigmoid);
    }

    /** Returns the one array of labels, in the prediction's shape and type. */
    static NDArray targetFor(NDArray prediction, NDList labels) {
        return Shapes.labelsAs(onlyLabel(labels), prediction.getShape())
                .toType(prediction.getDataType(), false);
    }

    static NDArray onlyLabel(NDList labels) {
        if (labels.size() != 1) {
            throw new DataException(
                    "This loss needs one array of labels, and the batch has "
                            + labels.size()
                            + ". Give it one, or write a loss of your own.");
        }
        return labels.head();
    }
}
