package dev.trainbridge.training;

import dev.trainbridge.Device;
import dev.trainbridge.engine.CheckpointException;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.internal.data.Shareable;
import dev.trainbridge.internal.fit.Loop;
import dev.trainbridge.internal.fit.ResumableRun;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.translate.TranslateException;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Map;

/** The training loop, whole or a batch at a time. */
public final class EasyTrain {
    private EasyTrain() {}

    /**
     * Takes one step per batch, and after each epoch evaluates the validation data unless it is
     * null. {@link DefaultTrainingConfig#optMaxSteps} and its neighbours change that.
     */
    public static void fit(
            Trainer trainer, int numEpoch, Dataset trainingDataset, Dataset validateDataset)
            throws IOException, TranslateException {
        Loop.fit(new Fit(trainer, trainingDataset, validateDataset), numEpoch);
    }

    /**
     * Fits, and saves in a folder after each epoch, on Ctrl-C or SIGTERM, and every so many steps
     * unless that is 0. Called again with the folder, it goes on from the last checkpoint.
     *
     * @throws CheckpointException if the folder is in use, or holds another run
     */
    public static void fit(
            Trainer trainer,
            int numEpoch,
            Dataset trainingDataset,
            Dataset validateDataset,
            Path checkpointDir,
            int checkpointEvery)
            throws IOException, TranslateException {
        Fit fit = new Fit(trainer, trainingDataset, validateDataset);
        ResumableRun.fit(fit, new History(trainer), numEpoch, checkpointDir, checkpointEvery);
    }

    /**
     * Runs forward and backward on every device, and returns when all have ended. Several calls
     * before one {@link Trainer#step} act as one large batch.
     *
     * @throws DataException if the batch does not fit the model or the loss
     * @throws WorkerException if a device fails, which drops the whole pending step
     */
    public static void trainBatch(Trainer trainer, Batch batch) {
        long begin = System.nanoTime();
        TrainingListener.BatchData told = dataOf(batch, trainer.batches().train(batch));
        trainer.addMetric("train", begin);
        trainer.notifyListeners(listener -> listener.onTrainingBatch(trainer, told));
    }

    /** Adds a batch to the evaluators' validation accumulators. */
    public static void validateBatch(Trainer trainer, Batch batch) {
        long begin = System.nanoTime();
        TrainingListener.BatchData told = dataOf(batch, trainer.batches().validate(batch));
        trainer.addMetric("validate", begin);
        trainer.notifyListeners(listener -> listener.onValidationBatch(trainer, told));
    }

    /** Validates every batch of a data set, unless it is null. */
    public static void evaluateDataset(Trainer trainer, Dataset testDataset)
            throws IOException, TranslateException {
        if (testDataset == null) {
            return;
        }
        boolean anyCame = false;
        try {
            for (Batch batch : trainer.iterateDataset(testDataset)) {
                anyCame = true;
                try (batch) {
                    validateBatch(trainer, batch);
                }
            }
            // A rank that has run out of batches goes on serving the others, until all have.
            while (trainer.batches().validateForOtherRanks()) {
                anyCame = true;
            }
        } catch (RuntimeException e) {
            trainer.session().announce(e);
            throw e;
        }
        Loop.requireBatches(anyCame);
    }

    private static TrainingListener.BatchData dataOf(Batch batch, NDList predictions) {
        if (batch instanceof Shareable.Spare) {
            return new TrainingListener.BatchData(batch);
        }
        return new TrainingListener.BatchData(
                batch, Map.of(Device.cpu(), batch.getLabels()), Map.of(Device.cpu(), predictions));
    }
}
