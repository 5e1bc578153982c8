package dev.trainbridge.training;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.engine.CheckpointException;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.core.Prelu;
import dev.trainbridge.nn.norm.BatchNorm;
import dev.trainbridge.nn.norm.Dropout;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.listener.EarlyStoppingListener;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.listener.TrainingListenerAdapter;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.io.TempDir;

class CheckpointTest {
    private static final Loss LOSS = Loss.softmaxCrossEntropyLoss();

    @TempDir Path folder;

    private static Rig withAdam(String engine, int devices, Block block, TrainingListener... more) {
        Tracker rate = Tracker.cosine().setBaseValue(0.1f).setMaxUpdates(9).build();
        return new Rig(
                engine,
                block,
                Rig.config(Loss.softmaxCrossEntropyLoss(), devices)
                        .optOptimizer(Optimizer.adam().optLearningRateTracker(rate).build())
                        .addTrainingListeners(TrainingListener.Defaults.basic())
                        .addTrainingListeners(more));
    }

    private static Dataset data(Rig rig, int batchSize) {
        return new ArrayDataset.Builder()
                .setData(rig.rows(14))
                .optLabels(rig.classes(14))
                .setSampling(batchSize, true)
                .build();
    }

    private static Block noisy() {
        return Rig.network().add(BatchNorm.builder().build()).add(Dropout.builder().build());
    }

    private static TrainingListener failingAt(int batch) {
        AtomicInteger batches = new AtomicInteger();
        return new TrainingListenerAdapter() {
            @Override
            public void onTrainingBatch(Trainer trainer, BatchData batchData) {
                if (batches.incrementAndGet() == batch) {
                    throw new ArithmeticException("planted");
                }
            }
        };
    }

    @OnBothEngines
    void aCheckpointGoesOnOnTheOtherEngineAndOtherDevices(String engine) {
        try (Rig first = withAdam(engine, 3, Rig.network().add(new Prelu()));
                Rig second =
                        withAdam(
                                engine.equals("MXNet") ? "PyTorch" : "MXNet",
                                2,
                                Rig.network().add(new Prelu()))) {
            first.train(7);
            first.train(8);
            first.trainer.save(folder.resolve("state"));
            second.trainer.load(folder.resolve("state"));
            assertArrayEquals(first.weights(), second.weights());
            first.train(9);
            second.train(9);
            assertArrayEquals(first.weights(), second.weights(), 1e-5f);
        }
    }

    @OnBothEngines
    void aFileThatDoesNotFitNamesTheParameterAndChangesNothing(String engine) {
        try (Rig first = withAdam(engine, 1, Rig.network());
                Rig plain = new Rig(engine, 1);
                Rig other =
                        new Rig(
                                engine,
                                Linear.builder().setUnits(3).build(),
                                Rig.config(LOSS, 1))) {
            Path file = folder.resolve("state");
            assertRefused(
                    IllegalStateException.class, "initialize", () -> first.trainer.save(file));
            first.train(4);
            first.trainer.save(file);
            other.train(4);
            float[] before = other.weights();
            assertRefused(
                    CheckpointException.class,
                    "has no 01Linear_bias",
                    () -> other.trainer.load(file));
            assertArrayEquals(before, other.weights());
            assertRefused(
                    CheckpointException.class, "state of Adam", () -> plain.trainer.load(file));
            plain.trainer.loadWeights(file);
            assertArrayEquals(first.weights(), plain.weights());
        }
    }

    @OnBothEngines
    void aResumedFitEndsAsOneThatKeptNoCheckpoints(String engine) throws Exception {
        Engine.getEngine(engine).setRandomSeed(3);
        try (Rig unbroken = withAdam(engine, 2, noisy())) {
            EasyTrain.fit(unbroken.trainer, 3, data(unbroken, 4), null);
            Engine.getEngine(engine).setRandomSeed(3);
            try (Rig rig = withAdam(engine, 2, noisy(), failingAt(8))) {
                assertThrows(
                        ArithmeticException.class,
                        () -> EasyTrain.fit(rig.trainer, 3, data(rig, 4), null, folder, 3));
            }
            try (Rig rig = withAdam(engine, 2, noisy())) {
                assertRefused(
                        CheckpointException.class,
                        "same data",
                        () -> EasyTrain.fit(rig.trainer, 3, data(rig, 5), null, folder, 3));
            }
            for (int failing : new int[] {0, 1}) { // The second finds the run finished.
                try (Rig rig = withAdam(engine, 2, noisy(), failingAt(failing))) {
                    EasyTrain.fit(rig.trainer, 3, data(rig, 4), null, folder, 0);
                    assertArrayEquals(unbroken.weights(), rig.weights());
                    assertEquals(3, rig.trainer.getTrainingResult().getEpoch());
                    assertEquals(
                            unbroken.trainer.getTrainingResult().getEvaluations(),
                            rig.trainer.getTrainingResult().getEvaluations());
                }
            }
        }
    }

    /** Never write its file again: it is as the last release of format 2 left it at step 6. */
    @OnBothEngines
    void aStoredRunResumesInsideAnEpoch(String engine) throws Exception {
        try (InputStream in = getClass().getResourceAsStream("/run-of-format-2.safetensors")) {
            Files.copy(in, folder.resolve("batch-000000006.safetensors"));
        }
        Engine.getEngine(engine).setRandomSeed(3);
        try (Rig unbroken = withAdam(engine, 2, Rig.network());
                Rig rig = withAdam(engine, 2, Rig.network(), failingAt(7))) {
            EasyTrain.fit(unbroken.trainer, 3, data(unbroken, 4), data(unbroken, 4));
            EasyTrain.fit(rig.trainer, 3, data(rig, 4), data(rig, 4), folder, 3);
            assertArrayEquals(unbroken.weights(), rig.weights(), 1e-5f);
        }
    }

    @OnBothEngines
    void aRunThatStoppedEarlyStopsThereAgain(String engine) {
        for (int failing : new int[] {0, 1}) {
            TrainingListener stopping =
                    EarlyStoppingListener.builder().optEarlyStopPctImprovement(99).build();
            try (Rig rig = withAdam(engine, 1, Rig.network(), stopping, failingAt(failing))) {
                var stop =
                        assertThrows(
                                EarlyStoppingListener.EarlyStoppedException.class,
                                () ->
                                        EasyTrain.fit(
                                                rig.trainer,
                                                9,
                                                data(rig, 4),
                                                data(rig, 4),
                                                folder,
                                                0));
                assertEquals(2, stop.getStopEpoch());
            }
        }
    }

    @OnBothEngines
    void aBlockThatDependsOnItsNumberOfRowsIsNotExported(String engine) {
        Block block =
                new SequentialBlock()
                        .addSingleton(x -> x.mul(x.size(0) * x.size(0)))
                        .add(Linear.builder().setUnits(4).build());
        try (Rig rig = new Rig(engine, block, Rig.config(LOSS, 1))) {
            rig.train(4);
            long sent = rig.trainer.session().graphsSent();
            assertRefused(
                    EngineException.class,
                    "any number of rows",
                    () ->
                            rig.trainer.export(
                                    folder.resolve("model.onnx"), new NDList(rig.rows(2))));
            assertEquals(0, folder.toFile().list().length);
            assertEquals(sent, rig.trainer.session().graphsSent()); // No sample was computed.
        }
    }
}
