package dev.trainbridge.djl;

import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.loss.Loss;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.files.Home;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.TreeMap;

/**
 * A configuration with the settings that DJL's has no word for. Set these first, since DJL's own
 * setters return its type. A trainer with it also reports each term of a composite loss. Not
 * thread-safe.
 */
public final class TrainbridgeConfig extends DefaultTrainingConfig {
    Float clipNorm; // Null for no clipping.
    int batchesPerStep = 1;
    int maxSteps;
    final Map<String, Map<String, ?>> extras = new TreeMap<>(); // Python's listeners.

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

    /**
     * Keeps a moving average of the trained weights and the batch statistics, which {@code
     * Trainbridge.fit} validates and saves as the best checkpoint.
     *
     * @param decay the share of the average that each update keeps, such as 0.999
     * @see Trainbridge#applyAverage
     */
    public TrainbridgeConfig optWeightAverage(double decay) {
        Settings.check(
                decay >= 0 && decay < 1,
                "Call optWeightAverage with at least 0 and below 1. It has " + decay + ".");
        extras.put(PythonListeners.AVERAGE, Map.of("decay", decay));
        return this;
    }

    /** Writes each epoch's results as a row. Each run has a file of its own in the folder. */
    public TrainbridgeConfig optCsvLog(Path folder) {
        extras.put(PythonListeners.CSV, Map.of("folder", Home.absolute(folder)));
        return this;
    }

    /**
     * Logs each epoch's results to MLflow, and every tenth step's loss, rate and gradient norm.
     *
     * @param experiment its name, or null for MLflow's default
     * @param trackingUri such as "sqlite:///mlflow.db", or null for MLflow's default
     */
    public TrainbridgeConfig optMlflow(String experiment, String trackingUri) {
        Map<String, String> settings = new HashMap<>();
        settings.put("experiment", experiment);
        settings.put("tracking_uri", trackingUri);
        extras.put(PythonListeners.MLFLOW, settings);
        return this;
    }

    /**
     * Writes PyTorch's Chrome trace of a few steps, with every device's thread in it.
     *
     * @param skip the steps to let pass first, such as 10, which warming up slows down
     */
    public TrainbridgeConfig optProfiler(Path folder, int skip, int steps) {
        Settings.check(skip >= 0, "optProfiler cannot skip " + skip + " steps. Give 0 or more.");
        Settings.positive("optProfiler", steps);
        extras.put(
                PythonListeners.PROFILER,
                Map.of("folder", Home.absolute(folder), "skip", skip, "steps", steps));
        return this;
    }
}
