package dev.trainbridge.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.evaluator.BinaryAccuracy;
import ai.djl.training.evaluator.Evaluator;
import ai.djl.training.evaluator.TopKAccuracy;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.session.LossKind;
import java.util.List;
import java.util.Set;

/**
 * The collector of one of {@code EasyTrain}'s batches. None of the user's code runs in it, besides
 * blocks and a loss, so little has to come back from the devices. What the evaluators are going to
 * ask for is computed with the backward pass.
 */
final class BatchCollector extends DjlCollector {
    // These have no state and read no values, so an early call does no harm.
    private static final Set<Class<?>> FORESEEABLE =
            Set.of(Accuracy.class, BinaryAccuracy.class, TopKAccuracy.class, TokenAccuracy.class);

    private final List<Evaluator> heard;
    private final LossKind lossKind;
    private final LossKind.Turn turn;
    private long rows;
    private NDList labels;
    private NDList predictions;

    /**
     * Takes the evaluators that a listener will update.
     *
     * @param turn null unless the batch is one of several in its step
     */
    BatchCollector(List<Evaluator> heard, LossKind lossKind, LossKind.Turn turn) {
        this.lossKind = lossKind;
        this.turn = turn;
        this.heard = heard;
        recording().enterBatch();
    }

    void note(NDList data, NDList batchLabels, NDList batchPredictions) {
        rows = data.head().isScalar() ? 1 : data.head().size(0);
        labels = batchLabels;
        predictions = batchPredictions;
        recording().handOut(Across.ours(predictions));
    }

    @Override
    public void backward(NDArray loss) {
        if (!heard.isEmpty()) {
            recording().keep(Across.ours(loss.sum()));
        }
        for (Evaluator evaluator : heard) {
            if (FORESEEABLE.contains(evaluator.getClass())) {
                recording().keep(Across.ours(evaluator.evaluate(labels, predictions).sum()));
            }
        }
        backward(loss, turn == null ? Goal::adding : this::asPartOfOneBatch);
    }

    private Goal asPartOfOneBatch(dev.trainbridge.ndarray.NDArray loss) {
        Score score =
                lossKind.weigh(loss, Across.ours(labels), Across.ours(predictions), rows, turn)
                        .trained();
        return score.weight() == null
                ? Goal.adding(score.sum())
                : new Goal(Goal.Kind.MEAN, score.sum(), score.weight(), List.of());
    }
}
