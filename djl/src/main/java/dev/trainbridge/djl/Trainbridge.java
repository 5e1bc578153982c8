package dev.trainbridge.djl;

import ai.djl.ndarray.NDList;
import ai.djl.nn.Block;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.Dataset;
import ai.djl.translate.TranslateException;
import dev.trainbridge.internal.fit.Loop;
import dev.trainbridge.internal.fit.Results;
import dev.trainbridge.internal.fit.ResumableRun;
import dev.trainbridge.internal.remote.RemoteTrainer;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Map;

/**
 * What the engine can do beyond DJL's API. A trainer must come from {@code Model.newTrainer}, on a
 * model of this engine. Thread-safe.
 */
public final class Trainbridge {
    /** The name by which DJL knows the engine. */
    public static final String ENGINE_NAME = "Trainbridge";

    private Trainbridge() {}

    /**
     * Returns a block of the PyTorch module or the Gluon block that a Python function makes.
     *
     * @param factory such as "my_models:classifier"
     * @param arguments the function's keyword arguments
     */
    public static Block fromPython(String factory, Map<String, ?> arguments) {
        return Faults.asDjls(() -> new PythonModel(factory, arguments));
    }

    /** Does what {@code EasyTrain.fit} does, and heeds all of a {@link TrainbridgeConfig}. */
    public static void fit(
            Trainer trainer, int numEpoch, Dataset trainingDataset, Dataset validateDataset)
            throws IOException, TranslateException {
        DjlFit fit = new DjlFit(ours(trainer), trainingDataset, validateDataset);
        Faults.fit(() -> Loop.fit(fit, numEpoch));
    }

    /**
     * Does the same, and saves in a folder after each epoch, on Ctrl-C or SIGTERM, and every so
     * many steps unless that is 0. Called again with the folder, it goes on from the last
     * checkpoint.
     */
    public static void fit(
            Trainer trainer,
            int numEpoch,
            Dataset trainingDataset,
            Dataset validateDataset,
            Path checkpointDir,
            int checkpointEvery)
            throws IOException, TranslateException {
        Training training = ours(trainer).training();
        training.requireSchedule();
        training.run(() -> {}); // So that weights which were replaced are compared as they are.
        DjlFit fit = new DjlFit(ours(trainer), trainingDataset, validateDataset);
        Results results = new DjlResults(trainer);
        Faults.fit(() -> ResumableRun.fit(fit, results, numEpoch, checkpointDir, checkpointEvery));
    }

    /** Writes the weights, and the state of the optimizer, its schedule and dropout. */
    public static void save(Trainer trainer, Path file) {
        Checkpoints.save(ours(trainer), RemoteTrainer.Destination.file(file), Map.of());
    }

    /** Reads what {@link #save} has written, on any devices, and drops any pending step. */
    public static void load(Trainer trainer, Path file) {
        Checkpoints.load(ours(trainer), file);
    }

    /** Writes the block as ONNX, from an example of its input. The number of rows is left free. */
    public static void export(Trainer trainer, Path file, NDList example) {
        ours(trainer).training().export(file, example);
    }

    /** Returns this process's number in a job, such as torchrun starts, or 0. */
    public static int getRank(Trainer trainer) {
        return ours(trainer).training().session.ranks().rank();
    }

    private static DjlTrainer ours(Trainer trainer) {
        if (trainer instanceof DjlTrainer ours) {
            return ours;
        }
        throw new IllegalArgumentException(
                "This trainer is not the Trainbridge engine's. Make it with Model.newTrainer, on"
                        + " Model.newInstance(name, \"Trainbridge\").");
    }
}
