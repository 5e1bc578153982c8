package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.session.LossKind;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.loss.AbstractCompositeLoss;
import dev.trainbridge.training.loss.IndexLoss;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.loss.MaskedSoftmaxCrossEntropyLoss;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;

/** Turns a batch's loss and evaluators into a goal. Each sees the whole batch. */
final class Scoring {
    private final List<Evaluator> evaluators;
    private final boolean stock;
    private final boolean isAlone;
    private final LossKind kind = new LossKind(this::scalarLoss);

    /** The first evaluator is the loss. */
    Scoring(List<Evaluator> evaluators, boolean isAlone) {
        this.isAlone = isAlone;
        this.evaluators = evaluators;
        stock = evaluators.stream().allMatch(Scoring::isStock);
    }

    /** Tells whether each is one of ours, and thus a mean or a sum over rows. */
    boolean isStock() {
        return stock;
    }

    /** What a batch is scored for. */
    enum Turn {
        VALIDATION,
        FIRST_OF_STEP,
        LATER_IN_STEP
    }

    /**
     * Records the loss and the evaluators.
     *
     * @param share the part of the weight and the totals that is this rank's, if all see these rows
     */
    Goal goal(Turn turn, NDList labels, NDList predictions, long rows, double share) {
        LossKind.Weighed loss = weigh(turn, labels, predictions, rows);
        List<Score> scores = new ArrayList<>(List.of(loss.counted()));
        for (Evaluator evaluator : evaluators.subList(1, evaluators.size())) {
            scores.add(
                    Access.LEDGER.of(evaluator).score(new NDList(labels), new NDList(predictions)));
        }
        if (share != 1) {
            scores.replaceAll(
                    score -> new Score(score.sum().mul(share), times(score.weight(), share)));
        }
        if (turn == Turn.VALIDATION) {
            return new Goal(Goal.Kind.VALIDATE, null, null, scores);
        }
        // Each total costs the devices a read.
        boolean isHeard = scores.size() > 1 || Access.LEDGER.of(evaluators.get(0)).hasKeys();
        Object weight = loss.trained().weight();
        return new Goal(
                weight == null ? Goal.Kind.SUM : Goal.Kind.MEAN,
                loss.trained().sum(),
                share == 1 ? weight : times(weight, share),
                isHeard ? scores : List.of());
    }

    private LossKind.Weighed weigh(Turn turn, NDList labels, NDList predictions, long rows) {
        NDArray value = scalarLoss(labels, predictions);
        Evaluator loss = evaluators.get(0);
        if (!isStock(loss)) {
            return kind.weigh(value, labels, predictions, rows, turn == Turn.LATER_IN_STEP);
        }
        if (!(loss instanceof MaskedSoftmaxCrossEntropyLoss)) {
            return LossKind.weighMean(value, rows);
        }
        // A step without weight is skipped. Other ranks may have more than padding.
        boolean isEmpty = turn == Turn.FIRST_OF_STEP && isAlone && isAllZero(labels.get(1));
        return new LossKind.Weighed(new Score(value, isEmpty ? 0 : null), new Score(value, null));
    }

    private NDArray scalarLoss(NDList labels, NDList predictions) {
        NDArray loss = evaluators.get(0).evaluate(new NDList(labels), new NDList(predictions));
        // DJL's backward pass sums a loss that is not a scalar.
        return Elementwise.asReal(loss.getShape().isScalar() ? loss : loss.sum());
    }

    private static boolean isAllZero(NDArray array) {
        return Stream.of(array.toArray()).allMatch(number -> number.doubleValue() == 0);
    }

    private static Object times(Object weight, double share) {
        if (weight instanceof NDArray array) {
            return array.mul(share);
        }
        return weight == null ? null : ((Number) weight).doubleValue() * share;
    }

    private static boolean isStock(Evaluator evaluator) {
        Package home = evaluator.getClass().getPackage();
        return (home == Loss.class.getPackage() || home == Evaluator.class.getPackage())
                && !(evaluator instanceof AbstractCompositeLoss)
                && !(evaluator instanceof IndexLoss);
    }
}
