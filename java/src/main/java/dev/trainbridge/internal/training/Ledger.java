package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.ndarray.NDList;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.BiFunction;

/** An evaluator's running totals, by key. Thread-safe. */
public final class Ledger {
    private final Map<String, Total> totals = new ConcurrentHashMap<>();
    private final BiFunction<NDList, NDList, Score> scorer;
    private final boolean unused;
    private volatile Runnable catchUp = () -> {};
    private volatile double floor;

    /** The scorer takes labels and predictions. */
    public Ledger(BiFunction<NDList, NDList, Score> scorer, boolean unused) {
        this.unused = unused;
        this.scorer = scorer;
    }

    /** Tells whether the evaluator updates its accumulators itself, so that no trainer may. */
    public boolean isUnused() {
        return unused;
    }

    /** Scores labels and predictions. */
    public Score score(NDList labels, NDList predictions) {
        Score score = scorer.apply(labels, predictions);
        setFloor(score.floor());
        return score;
    }

    /** Sets what the evaluator raises a smaller count to. */
    void setFloor(double floor) {
        this.floor = floor;
    }

    /**
     * Sets what fetches the totals that are still on the devices, when someone looks before the
     * step.
     */
    void setCatchUp(Runnable catchUp) {
        this.catchUp = catchUp;
    }

    boolean hasKeys() {
        return !totals.isEmpty();
    }

    /** Opens a key, or empties it. */
    public void reset(String key) {
        catchUp.run();
        totals.put(key, Total.NONE);
    }

    /** Adds to a key, if it is open. */
    public void add(String key, Total total) {
        totals.computeIfPresent(key, (unused, sofar) -> sofar.plus(total, 1));
    }

    /** Replaces what a key holds, if it is open. */
    public void replace(String key, Total total) {
        totals.replace(key, total);
    }

    /** Returns a key's mean. */
    public float value(String key) {
        Total total = total(key);
        boolean isRaised = total.weight() < floor && total != Total.NONE;
        return (isRaised ? new Total(total.sum(), floor) : total).value();
    }

    /** Returns all that a key holds. */
    public Total total(String key) {
        catchUp.run();
        Total total = totals.get(key);
        if (total == null) {
            throw new IllegalArgumentException(
                    "There is no accumulator \""
                            + key
                            + "\". Add it, or train with TrainingListener.Defaults.basic().");
        }
        return total;
    }
}
