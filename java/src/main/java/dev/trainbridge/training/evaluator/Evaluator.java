package dev.trainbridge.training.evaluator;

import dev.trainbridge.internal.Access;
import dev.trainbridge.internal.training.Ledger;
import dev.trainbridge.internal.training.Score;
import dev.trainbridge.internal.training.Total;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;

/**
 * A measure of predictions against labels. A trainer traces {@link #evaluate} and computes it on
 * the devices. Accumulators hold sums and counts, so uneven batches weigh what they should.
 * Thread-safe.
 */
public abstract class Evaluator {
    static {
        Access.toLedgers(evaluator -> evaluator.ledger);
    }

    private final String name;
    private final Ledger ledger;

    @SuppressWarnings("this-escape") // The ledger calls nothing until it is used.
    public Evaluator(String name) {
        this.name = name;
        ledger = new Ledger(this::score);
    }

    public String getName() {
        return name;
    }

    /** Returns the measure's mean over the rows, or its value for each. */
    public abstract NDArray evaluate(NDList labels, NDList predictions);

    public final void addAccumulator(String key) {
        ledger.reset(key);
    }

    public final void resetAccumulator(String key) {
        ledger.reset(key);
    }

    /** Adds host arrays to an accumulator. */
    public final void updateAccumulator(String key, NDList labels, NDList predictions) {
        Score score = score(labels, predictions);
        ledger.add(
                key, new Total(score.sum().getDouble(), ((Number) score.weight()).doubleValue()));
    }

    /** Returns an accumulator's mean, which is NaN while it is empty. */
    public final float getAccumulator(String key) {
        return ledger.value(key);
    }

    Score score(NDList labels, NDList predictions) {
        long rows = (labels.isEmpty() ? predictions : labels).head().size(0);
        return new Score(evaluate(labels, predictions).mean().mul(rows), rows);
    }
}
