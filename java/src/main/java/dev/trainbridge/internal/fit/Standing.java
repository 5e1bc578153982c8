package dev.trainbridge.internal.fit;

import dev.trainbridge.internal.array.Randomness;
import java.util.Map;

/** How far a fit has come. What it does next follows from this, so it can start anywhere. */
final class Standing {
    long epoch;
    long epochSeed = Randomness.nextEpochSeed();
    long batch; // Of this epoch.
    long rows; // Of this epoch and of all the ranks, however many there are.
    long attempts; // Steps, skipped ones included.
    long steps;
    long attemptsAtResults;
    long stepsAtResults;

    boolean hasNewSteps() {
        return attempts > attemptsAtResults;
    }

    void endEpoch() {
        epoch++;
        beginEpochAgain();
        epochSeed = Randomness.nextEpochSeed();
    }

    void beginEpochAgain() {
        batch = 0;
        rows = 0;
    }

    Map<String, Object> position() {
        return Map.of(
                "epoch", epoch,
                "epoch_seed", epochSeed,
                "batch", batch,
                "rows", rows,
                "batches_ever", attempts,
                "steps", steps,
                "attempts_at_results", attemptsAtResults,
                "steps_at_results", stepsAtResults);
    }

    /** A run that stores no such counts had results after each epoch, and a step a batch. */
    void restore(Map<?, ?> position, int results) {
        epochSeed = (Long) position.get("epoch_seed");
        batch = (Long) position.get("batch");
        rows = (Long) position.get("rows");
        attempts = (Long) position.get("batches_ever");
        epoch = count(position, "epoch", results);
        steps = count(position, "steps", attempts);
        attemptsAtResults = count(position, "attempts_at_results", attempts - batch);
        stepsAtResults = count(position, "steps_at_results", attempts - batch);
    }

    private static long count(Map<?, ?> position, String key, long inFormat1) {
        return position.get(key) instanceof Long stored ? stored : inFormat1;
    }
}
