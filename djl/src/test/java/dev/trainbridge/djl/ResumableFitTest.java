package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.engine.EngineException;
import ai.djl.modality.cv.transform.RandomFlipLeftRight;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Blocks;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.evaluator.Evaluator;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.listener.TrainingListenerAdapter;
import ai.djl.training.loss.Loss;
import ai.djl.training.loss.SimpleCompositeLoss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.CancellationException;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** A folder belongs to one run, and a resumed epoch is reported whole. */
class ResumableFitTest {
    private static final String STRICT = "trainbridge.strictResume";

    private final Model model = Model.newInstance("tested", Trainbridge.ENGINE_NAME);
    private final NDManager manager = model.getNDManager();
    @TempDir private Path folder;

    @AfterEach
    void close() {
        model.close();
        System.clearProperty(STRICT);
    }

    @Test
    void aResumedEpochReportsAllOfItsBatches() throws Exception {
        Map<String, Float> unbroken = fit(config(), 2, data(0), folder.resolve("unbroken"));
        assertThrows(CancellationException.class, () -> fit(stoppedAt(6), 2, data(0), folder));
        assertEquals(unbroken, fit(config(), 2, data(0), folder));
    }

    @Test
    void anEvaluatorWhoseTotalsCannotComeBackIsRefusedInsideAnEpoch() {
        assertThrows(
                CancellationException.class,
                () -> fit(stoppedAt(2).addEvaluator(new Counting()), 1, data(0), folder));
        assertRefused(
                "[counting]", () -> fit(config().addEvaluator(new Counting()), 1, data(0), folder));
    }

    @Test
    void anotherRunIsRefusedByNameAndIfLetInDeletesNoModel() throws Exception {
        fit(config(), 1, data(0), folder);
        byte[] best = Files.readAllBytes(folder.resolve("best.safetensors"));
        assertRefused("trained on other data", () -> fit(config(), 5, data(1), folder));
        assertRefused(
                "and is SoftmaxCrossEntropyLoss",
                () -> fit(config(Loss.softmaxCrossEntropyLoss()), 5, data(0), folder));
        try (Trainer trainer = trainer(config())) {
            assertRefused(
                    "no validation data",
                    () -> Trainbridge.fit(trainer, 5, data(0), data(0), folder, 0));
        }
        System.setProperty(STRICT, "false");
        fit(config(), 5, data(1), folder);
        assertArrayEquals(best, Files.readAllBytes(folder.resolve("earlier-1/best.safetensors")));
    }

    @Test
    void aLiveTrainerIsNotRolledBack() throws Exception {
        try (Trainer trainer = trainer(config())) {
            Trainbridge.fit(trainer, 1, data(0), null, folder, 0);
            Trainbridge.fit(trainer, 2, data(0), null, folder, 0);
            Executable more = () -> Trainbridge.fit(trainer, 4, data(0), null, folder, 0);
            model.getBlock().getParameters().valueAt(0).getArray().muli(2);
            assertRefused("has other values for", more);
            EasyTrain.fit(trainer, 1, data(0), null);
            assertRefused("this trainer is at step 9", more);
        }
    }

    @Test
    void otherLayersOnTheSameWeightsAreRefused() throws Exception {
        fit(config(), 1, data(0), folder);
        try (Trainer trainer = trainer(config())) {
            ((SequentialBlock) model.getBlock()).addSingleton(NDArray::tanh);
            for (int epochs : new int[] {1, 2}) { // The run has ended after 1, and makes no pass.
                assertRefused(
                        "other layers",
                        () -> Trainbridge.fit(trainer, epochs, data(0), null, folder, 0));
            }
        }
    }

    @Test
    void aProgramWhoseDataHasGrownCanStartAgain() throws Exception {
        for (int epochs : new int[] {2, 3}) {
            try (Trainer trainer = trainer(config())) {
                Trainbridge.fit(trainer, 1, data(0, 8), null, folder, 0);
                Trainbridge.fit(trainer, epochs, data(0), null, folder, 0);
                assertEquals(epochs, trainer.getTrainingResult().getEpoch());
            }
        }
    }

    @Test
    void aTrackerThatCannotGoBackDoesNotTrainAtItsLaterRate() throws Exception {
        var falling = Tracker.multiFactor().setBaseValue(0.1f).optFactor(0.5f);
        Tracker rate = falling.setSteps(new int[] {4, 9}).build();
        Optimizer sgd = Optimizer.sgd().setLearningRateTracker(rate).build();
        try (Trainer trainer = trainer(config().optOptimizer(sgd))) {
            Trainbridge.fit(trainer, 2, data(0), null, folder, 0);
            Trainbridge.load(trainer, folder.resolve("batch-000000003.safetensors"));
            Executable more = () -> EasyTrain.fit(trainer, 1, data(0), null);
            assertTrue(
                    assertThrows(IllegalStateException.class, more)
                            .getMessage()
                            .contains("cannot go back"));
        }
    }

    /** Never write its file again: it is as the last release of format 2 left it at step 5. */
    @Test
    void aStoredRunResumesInsideAnEpoch() throws Exception {
        fit(config(), 3, data(0), folder.resolve("unbroken"));
        float[] unbroken = weights();
        try (InputStream in = getClass().getResourceAsStream("/run-of-format-2.safetensors")) {
            Files.copy(in, folder.resolve("batch-000000005.safetensors"));
        }
        fit(stoppedAt(5), 3, data(0), folder);
        assertArrayEquals(unbroken, weights(), 1e-6f);
    }

    private float[] weights() {
        return model.getBlock().getParameters().valueAt(0).getArray().toFloatArray();
    }

    private Map<String, Float> fit(DefaultTrainingConfig config, int epochs, Dataset data, Path run)
            throws Exception {
        try (Trainer trainer = trainer(config)) {
            Trainbridge.fit(trainer, epochs, data, null, run, 1);
            return Map.copyOf(trainer.getTrainingResult().getEvaluations());
        }
    }

    private Trainer trainer(DefaultTrainingConfig config) {
        Engine.getEngine(Trainbridge.ENGINE_NAME).setRandomSeed(3);
        model.setBlock(
                new SequentialBlock()
                        .add(Blocks.batchFlattenBlock())
                        .add(Linear.builder().setUnits(3).build()));
        Trainer trainer = model.newTrainer(config);
        trainer.initialize(new Shape(1, 2, 2, 1));
        return trainer;
    }

    private Dataset data(int shift) {
        return data(shift, 13);
    }

    private Dataset data(int shift, int rows) {
        return new ArrayDataset.Builder()
                .setData(manager.arange(4f * rows).sin().reshape(rows, 2, 2, 1))
                .optLabels(manager.arange((float) rows).add(shift).mod(3))
                .addTransform(new RandomFlipLeftRight())
                .setSampling(5, true)
                .build();
    }

    private static DefaultTrainingConfig config() {
        return config(
                new SimpleCompositeLoss()
                        .addLoss(Loss.softmaxCrossEntropyLoss("once"))
                        .addLoss(Loss.softmaxCrossEntropyLoss("twice", 2, -1, true, true)));
    }

    private static DefaultTrainingConfig config(Loss loss) {
        return new DefaultTrainingConfig(loss)
                .optDevices(new Device[] {Device.cpu()})
                .addEvaluator(new Accuracy())
                .addTrainingListeners(TrainingListener.Defaults.basic());
    }

    private static DefaultTrainingConfig stoppedAt(int batch) {
        return config().addTrainingListeners(
                        new TrainingListenerAdapter() {
                            private int batches;

                            @Override
                            public void onTrainingBatch(Trainer trainer, BatchData data) {
                                if (++batches == batch) {
                                    throw new CancellationException();
                                }
                            }
                        });
    }

    private static void assertRefused(String words, Executable fit) {
        String message = assertThrows(EngineException.class, fit).getMessage();
        assertTrue(message.contains(words), message);
    }

    /** Keeps its one total in a field. */
    private static final class Counting extends Evaluator {
        private int batches;

        Counting() {
            super("counting");
        }

        @Override
        public NDArray evaluate(NDList labels, NDList predictions) {
            return predictions.head();
        }

        @Override
        public void addAccumulator(String key) {}

        @Override
        public void updateAccumulator(String key, NDList labels, NDList predictions) {
            batches++;
        }

        @Override
        public void resetAccumulator(String key) {}

        @Override
        public float getAccumulator(String key) {
            return batches;
        }
    }
}
