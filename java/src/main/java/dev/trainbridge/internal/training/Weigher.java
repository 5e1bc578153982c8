package dev.trainbridge.internal.training;

import dev.trainbridge.internal.SavedState;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.array.Score.Way;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.session.LossKind;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.loss.AbstractCompositeLoss;
import dev.trainbridge.training.loss.IndexLoss;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.loss.MaskedSoftmaxCrossEntropyLoss;
import java.util.stream.Stream;

/** Records a loss or an evaluator on a batch, as a sum and a weight. */
public final class Weigher {
    private final Evaluator evaluator;
    private final boolean isStock;
    private final LossKind kind;

    public Weigher(Evaluator evaluator) {
        this.evaluator = evaluator;
        isStock = isStock(evaluator);
        kind =
                new LossKind(
                        this::scalar, () -> new SavedState(Stream.of(evaluator), Evaluator.class));
    }

    /** Needs a recording. */
    public LossKind.Weighed weigh(
            NDList labels, NDList predictions, long rows, LossKind.Turn turn) {
        NDArray value = scalar(labels, predictions);
        if (!isStock) {
            return kind.weigh(value, labels, predictions, rows, turn);
        }
        if (evaluator instanceof MaskedSoftmaxCrossEntropyLoss) {
            return new LossKind.Weighed(new Score(value, null), new Score(value, null));
        }
        return LossKind.weighByRows(value, rows, Way.MEAN);
    }

    /** Tells whether it is one of ours, and thus a mean or a sum over rows. */
    static boolean isStock(Evaluator evaluator) {
        Package home = evaluator.getClass().getPackage();
        return (home == Loss.class.getPackage() || home == Evaluator.class.getPackage())
                && !(evaluator instanceof AbstractCompositeLoss)
                && !(evaluator instanceof IndexLoss);
    }

    private NDArray scalar(NDList labels, NDList predictions) {
        NDArray value = evaluator.evaluate(new NDList(labels), new NDList(predictions));
        if (value.getShape().isScalar()) {
            return Elementwise.asReal(value);
        }
        // DJL's backward pass sums a loss that is not a scalar.
        return evaluator instanceof Loss ? Elementwise.asReal(value.sum()) : value.mean();
    }
}
