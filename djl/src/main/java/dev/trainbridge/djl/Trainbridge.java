package dev.trainbridge.djl;

import ai.djl.Model;
import ai.djl.ndarray.NDList;
import ai.djl.nn.Block;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.loss.Loss;
import ai.djl.translate.TranslateException;
import dev.trainbridge.internal.fit.Loop;
import dev.trainbridge.internal.fit.Results;
import dev.trainbridge.internal.fit.ResumableRun;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.PretrainedFunction;
import java.io.Closeable;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Map;
import java.util.Objects;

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
        return Faults.asDjls(() -> new PythonModel(RemoteBlock.Kind.FACTORY, factory, arguments));
    }

    /**
     * Returns a block of a Hugging Face model, whose output is its logits or its hidden states.
     *
     * @param source a name on the hub, or a folder
     * @param task such as "text-classification"
     * @param options for {@code from_pretrained}, and "lora" for an adapter's rank
     */
    public static Block fromPretrained(String source, String task, Map<String, ?> options) {
        Objects.requireNonNull(task, "task");
        return Faults.asDjls(
                () -> new PretrainedModel(new PretrainedFunction(source, task, options)));
    }

    /**
     * Returns the loss that Hugging Face's models have for a task. Labels of -100 are padding. For
     * "text-generation" the labels are the ids, and each place is scored on the next one.
     */
    public static Loss pretrainedLoss(String task) {
        return new PretrainedLoss(task);
    }

    /** Writes a pretrained model, or its adapter, and its tokenizer or processor to a folder. */
    public static void savePretrained(Model model, Path folder) {
        Faults.run(() -> PretrainedModel.of(model).save(folder));
    }

    /**
     * Returns the text that a pretrained model writes after a prompt, or in answer to it.
     *
     * @param options for {@code generate} in transformers, such as "max_new_tokens"
     */
    public static String generate(Model model, String prompt, Map<String, ?> options) {
        return Faults.asDjls(
                () -> PretrainedModel.of(model).generate(model.getNDManager(), prompt, options));
    }

    /** Does what {@code EasyTrain.fit} does, and heeds all of a {@link TrainbridgeConfig}. */
    public static void fit(
            Trainer trainer, int numEpoch, Dataset trainingDataset, Dataset validateDataset)
            throws IOException, TranslateException {
        DjlFit fit = new DjlFit(ours(trainer), trainingDataset, validateDataset);
        ours(trainer).extras.fit(() -> Loop.fit(fit, numEpoch));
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
        PythonListeners extras = ours(trainer).extras;
        extras.fit(() -> ResumableRun.fit(fit, results, numEpoch, checkpointDir, checkpointEvery));
    }

    /** Writes the weights, and the state of the optimizer, its schedule and dropout. */
    public static void save(Trainer trainer, Path file) {
        Checkpoints.save(ours(trainer), RemoteTrainer.Destination.file(file), Map.of());
    }

    /** Reads what {@link #save} has written, on any devices, and drops any pending step. */
    public static void load(Trainer trainer, Path file) {
        ours(trainer).extras.load(file, false, () -> Checkpoints.load(ours(trainer), file));
    }

    /**
     * Gives the model the average of its weights, to evaluate, predict, save or export it. Closing
     * the result gives it its own back, unless the trainer has made a step or been closed since.
     *
     * @see TrainbridgeConfig#optWeightAverage
     */
    public static Closeable applyAverage(Trainer trainer) {
        if (!ours(trainer).extras.averages()) {
            throw new IllegalStateException(
                    "This trainer keeps no average. Call optWeightAverage on its configuration.");
        }
        return ours(trainer).extras.applyAverage();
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
