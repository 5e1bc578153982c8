package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.session.LossKind;
import dev.trainbridge.internal.session.LossKind.Turn;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.loss.MaskedSoftmaxCrossEntropyLoss;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;

/** Turns a batch's loss and evaluators into a goal. Each sees the whole batch. */
final class Scoring {
    private final List<Evaluator> evaluators;
    private final boolean stock;
    private final boolean isAlone;
    private final Weigher weigher;

    /** The first evaluator is the loss. */
    Scoring(List<Evaluator> evaluators, boolean isAlone) {
        this.isAlone = isAlone;
        this.evaluators = evaluators;
        stock = evaluators.stream().allMatch(Weigher::isStock);
        weigher = new Weigher(evaluators.get(0));
    }

    /** Tells whether each is one of ours, and thus a mean or a sum over rows. */
    boolean isStock() {
        return stock;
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
        for (int i = 0; i < scores.size() && turn == Turn.LATER_IN_STEP; i++) {
            Access.LEDGER.of(evaluators.get(i)).prepareFor(scores.get(i), i == 0);
        }
        for (int i = 0; i < scores.size(); i++) {
            Access.LEDGER.of(evaluators.get(i)).announce(scores.get(i), rows, turn);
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
        LossKind.Weighed loss = weigher.weigh(labels, predictions, rows, turn);
        // A step without weight is skipped. Other ranks may have more than padding.
        boolean isEmpty =
                evaluators.get(0).getClass() == MaskedSoftmaxCrossEntropyLoss.class
                        && turn == Turn.FIRST_OF_STEP
                        && isAlone
                        && isAllZero(labels.get(1));
        return isEmpty
                ? new LossKind.Weighed(new Score(loss.trained().sum(), 0), loss.counted())
                : loss;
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
}
