package dev.trainbridge.internal.training;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.array.Score.Way;
import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.internal.session.LossKind.Turn;
import dev.trainbridge.internal.training.Figure.Part;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.BiFunction;

/**
 * An evaluator's running figures, by key. Thread-safe, though a trainer's session must be held to
 * announce a batch or to credit it.
 */
public final class Ledger {
    private static final String VALIDATED = EvaluatorTrainingListener.VALIDATE_EPOCH;
    private static final String REMEDY = " Give it the same terms on every batch.";

    private final Map<String, Figure> figures = new ConcurrentHashMap<>();
    private final BiFunction<NDList, NDList, Score> scorer;
    private final boolean unused;
    private volatile Runnable catchUp = () -> {};
    private Awaited training = Awaited.NONE;
    private Awaited validation = Awaited.NONE;
    private boolean stepHasFigure;

    /** The batches whose total is yet to come from the devices, which know only its two numbers. */
    private record Awaited(Way way, double floor, long rows, int batches) {
        static final Awaited NONE = new Awaited(null, 0, 0, 0);

        Awaited plus(Score score, long more) {
            Way newer = score.way() == null ? way : score.way();
            return new Awaited(
                    batches == 0 || way == null ? newer : way.and(newer),
                    Math.max(floor, score.floor()),
                    rows + more,
                    batches + 1);
        }

        /** The way stays, for padding and for a rank that has not seen a batch. */
        Awaited emptied() {
            return new Awaited(way, 0, 0, 0);
        }

        Part with(Total total) {
            Way known = way == null ? Figure.of(total).all().way() : way;
            return Part.of(known, total, floor, rows, batches);
        }
    }

    /** The scorer takes labels and predictions. */
    public Ledger(BiFunction<NDList, NDList, Score> scorer, boolean unused) {
        this.unused = unused;
        this.scorer = scorer;
    }

    /** Tells whether the evaluator updates its accumulators itself, so that no trainer may. */
    public boolean isUnused() {
        return unused;
    }

    /** Opens a key, or empties it. */
    public void reset(String key) {
        catchUp.run();
        figures.put(key, Figure.NONE);
    }

    /** Scores a batch and adds it to a key, if that is open. Needs a recording. */
    public void add(String key, NDList labels, NDList predictions, long rows) {
        Score score = score(labels, predictions);
        Object weight = score.weight() instanceof NDArray n ? n.toArray()[0] : score.weight();
        double count = weight == null ? Double.NaN : ((Number) weight).doubleValue();
        Total total = new Total(score.sum().toArray()[0].doubleValue(), count);
        add(key, Awaited.NONE.plus(score, rows).with(total), false);
    }

    /** Replaces what a key holds, if it is open. */
    public void replace(String key, Figure figure) {
        figures.replace(key, figure);
    }

    /** Returns all that a key holds. */
    public Figure figure(String key) {
        catchUp.run();
        Figure figure = figures.get(key);
        if (figure == null) {
            throw new IllegalArgumentException(
                    "There is no accumulator \""
                            + key
                            + "\". Add it, or train with TrainingListener.Defaults.basic().");
        }
        return figure;
    }

    Score score(NDList labels, NDList predictions) {
        return scorer.apply(labels, predictions);
    }

    /**
     * Sets what fetches the totals that are still on the devices, when someone looks before the
     * step.
     */
    void setCatchUp(Runnable catchUp) {
        this.catchUp = catchUp;
    }

    boolean hasKeys() {
        return !figures.isEmpty();
    }

    /** The devices cannot add a batch to others that are weighed in another unit. */
    void prepareFor(Score score, boolean isLoss) {
        if (isInAnotherUnit(score.way())) {
            catchUp.run();
        }
        if (isInAnotherUnit(score.way()) && !isLoss) { // A loss has been made to fit its step.
            throw new EngineException(
                    "The ranks cannot combine the batches of this step, since an evaluator is a sum"
                            + " or a mean over a count on only some of them."
                            + REMEDY);
        }
    }

    /** Is told of a batch that the devices are about to score. */
    void announce(Score score, long rows, Turn turn) {
        if (turn == Turn.VALIDATION) {
            validation = validation.emptied().plus(score, rows);
        } else {
            boolean follows = turn == Turn.LATER_IN_STEP;
            stepHasFigure &= follows;
            training = (follows ? training : training.emptied()).plus(score, rows);
        }
    }

    void creditTraining(Total total) {
        Part part = training.with(total);
        add(EvaluatorTrainingListener.TRAIN_EPOCH, part, stepHasFigure);
        add(EvaluatorTrainingListener.TRAIN_PROGRESS, part, stepHasFigure);
        replace(EvaluatorTrainingListener.TRAIN_ALL, Figure.NONE.plus(part, false));
        training = training.emptied();
        stepHasFigure = true;
    }

    void creditValidation(Total total) {
        Part part = (validation.equals(Awaited.NONE) ? training.emptied() : validation).with(total);
        validation = validation.emptied();
        Part before = figures.getOrDefault(VALIDATED, Figure.NONE).all();
        if (before.plus(part).way() == Way.MIXED && isSumAndMean(before.way(), part.way())) {
            throw new EngineException(
                    "The validation's batches cannot be combined, since the loss or an evaluator is"
                            + " a sum on some and a mean on others."
                            + REMEDY);
        }
        add(VALIDATED, part, false);
    }

    private void add(String key, Part part, boolean continuesTheStep) {
        figures.computeIfPresent(key, (same, sofar) -> sofar.plus(part, continuesTheStep));
    }

    private boolean isInAnotherUnit(Way way) {
        Way before = training.way;
        boolean differs = training.batches > 0 && way != null && before != null && way != before;
        return differs && !(way.isInRows() && before.isInRows());
    }

    private static boolean isSumAndMean(Way one, Way other) {
        Way rest = one == Way.SUM ? other : other == Way.SUM ? one : null;
        return rest == Way.ITEMS || rest == Way.MEAN;
    }
}
