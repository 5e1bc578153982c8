package dev.trainbridge.djl;

import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.loss.Loss;
import dev.trainbridge.internal.Settings;

/**
 * A configuration with the settings that DJL's has no word for. Set these first, since DJL's own
 * setters return its type. Not thread-safe.
 */
public final class TrainbridgeConfig extends DefaultTrainingConfig {
    Float clipNorm; // Null for no clipping.
    int batchesPerStep = 1;
    int maxSteps;

    public TrainbridgeConfig(Loss loss) {
        super(loss);
    }

    /** Scales each step's gradients down, together, until their Euclidean norm is at most this. */
    public TrainbridgeConfig optClipGradNorm(float norm) {
        Settings.check(
                norm > 0, "Call optClipGradNorm with a number above 0. It has " + norm + ".");
        clipNorm = norm;
        return this;
    }

    /**
     * Has {@code Trainbridge.fit} make one step of so many batches, or of what an epoch has left,
     * as if they were one.
     */
    public TrainbridgeConfig optAccumulate(int batches) {
        batchesPerStep = (int) Settings.positive("optAccumulate", batches);
        return this;
    }

    /** Ends {@code Trainbridge.fit} after so many updates, unless its epochs run out first. */
    public TrainbridgeConfig optMaxSteps(int steps) {
        maxSteps = (int) Settings.positive("optMaxSteps", steps);
        return this;
    }
}
