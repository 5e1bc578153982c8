package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDArrays;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.ParameterStore;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.listener.TrainingListenerAdapter;
import ai.djl.training.loss.Loss;
import ai.djl.training.loss.SimpleCompositeLoss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import java.io.Closeable;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** The terms of a loss, the average of the weights, the logs and the trace. */
class ListenersTest {
    private Model model = Model.newInstance("tested", Trainbridge.ENGINE_NAME);
    @TempDir private Path folder;

    @AfterEach
    void close() {
        model.close();
        System.clearProperty("trainbridge.engine");
    }

    @Test
    void eachTermOfACompositeLossIsReportedUnderANameOfItsOwn() throws Exception {
        Loss terms =
                new SimpleCompositeLoss()
                        .addLoss(Loss.l1Loss("near"))
                        .addLoss(Loss.l2Loss("near", 2))
                        .addLoss(Loss.l2Loss("far", 6));
        try (Trainer trainer = trainer(new TrainbridgeConfig(terms))) {
            EasyTrain.fit(trainer, 2, data(), data());
            Map<String, Float> found = trainer.getTrainingResult().getEvaluations();
            for (String stage : List.of("train_", "validate_")) {
                float squares = found.get(stage + "near_2");
                assertEquals(3 * squares, found.get(stage + "far"), 1e-5);
                float sum = found.get(stage + "near") + 4 * squares;
                assertEquals(sum, found.get(stage + "loss"), 1e-5);
            }
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"PyTorch", "MXNet"})
    void theAverageIsValidatedAndSavedAndTrainingGoesOnWithoutIt(String engine) throws Exception {
        System.setProperty("trainbridge.engine", engine);
        Model earlier = model;
        model = Model.newInstance("tested", Trainbridge.ENGINE_NAME);
        earlier.close();
        NDArray average = null;
        try (Trainer trainer = trainer(config())) {
            for (int epoch = 0; epoch < 3; epoch++) {
                for (Batch batch : trainer.iterateDataset(data())) {
                    EasyTrain.trainBatch(trainer, batch);
                    trainer.step();
                    average = average == null ? all() : average.mul(0.75).add(all().mul(0.25));
                }
            }
        }
        float[] own = all().toFloatArray();
        assertThrows(CancellationException.class, () -> fit(stoppedAt(5).optWeightAverage(0.75)));
        try (Trainer trainer = trainer(config().optWeightAverage(0.75))) {
            Trainbridge.fit(trainer, 3, data(), data(), folder.resolve("run"), 1);
            assertArrayEquals(own, all().toFloatArray(), 1e-6f);
            Closeable applied = Trainbridge.applyAverage(trainer);
            try (applied) {
                assertArrayEquals(average.toFloatArray(), all().toFloatArray(), 1e-5f);
                NDList predictions = trainer.evaluate(new NDList(rows()));
                float loss = Loss.l2Loss().evaluate(new NDList(labels()), predictions).getFloat();
                assertEquals(loss, trainer.getTrainingResult().getValidateLoss(), 1e-5);
            }
            assertArrayEquals(own, all().toFloatArray(), 1e-6f);
            assertThrows(
                    UnsupportedOperationException.class,
                    () -> EasyTrain.fit(trainer, 1, data(), null));
        }
        try (Trainer trainer = trainer(config())) {
            Trainbridge.load(trainer, folder.resolve("run/best.safetensors"));
            assertArrayEquals(average.toFloatArray(), all().toFloatArray(), 1e-5f);
        }
    }

    @Test
    void aResumedRunGoesOnInItsOwnTableAndMlflowRun() throws Exception {
        Path logs = folder.resolve("logs");
        String store = "sqlite:///" + folder.resolve("mlflow.db");
        assertThrows(
                CancellationException.class,
                () -> fit(stoppedAt(6).optCsvLog(logs).optMlflow("tested", store)));
        assertEquals(List.of("FAILED 4"), mlflowRuns(store));
        float last = fit(config().optCsvLog(logs).optMlflow("tested", store));
        assertEquals(List.of("FINISHED 4 8 12"), mlflowRuns(store));
        List<String> rows = Files.readAllLines(onlyFileIn(logs));
        assertEquals(
                "epoch,step,train_L2Loss,train_loss,validate_L2Loss,validate_loss",
                rows.get(0).replace("\"", ""));
        assertEquals(
                List.of("1,4,", "2,8,", "3,12"),
                rows.stream().skip(1).map(row -> row.substring(0, 4)).toList());
        assertEquals(last, Float.parseFloat(rows.get(3).split(",")[5]));
    }

    @Test
    void aTraceHasTheChosenStepsOfEveryDevice() throws Exception {
        try (Trainer trainer = trainer(config().optProfiler(folder, 1, 2))) {
            EasyTrain.fit(trainer, 1, data(), null);
        }
        String trace = Files.readString(onlyFileIn(folder));
        for (String part : List.of("step 2", "step 3", "-cpu:0", "-cpu:1", "Backward")) {
            assertTrue(trace.contains(part), part);
        }
        assertFalse(trace.contains("step 4"));
    }

    @Test
    void aLoopThatCallsOnlyTheBlockAndStepHasAnAverageToo() throws Exception {
        model.setBlock(Linear.builder().setUnits(1).build());
        try (Trainer trainer = model.newTrainer(config().optWeightAverage(0.5))) {
            ParameterStore store = new ParameterStore(model.getNDManager(), false);
            model.getBlock().initialize(model.getNDManager(), DataType.FLOAT32, new Shape(1, 4));
            NDArray sum = all().zerosLike();
            for (int step = 0; step < 2; step++) {
                try (GradientCollector collector = trainer.newGradientCollector()) {
                    NDList outputs = model.getBlock().forward(store, new NDList(rows()), true);
                    collector.backward(outputs.head().sum());
                }
                trainer.step();
                sum.addi(all());
            }
            Trainbridge.applyAverage(trainer);
            assertArrayEquals(sum.div(2).toFloatArray(), all().toFloatArray(), 1e-6f);
        }
    }

    @Test
    void aModelKeepsTheAverageThatItHasWhenItsTrainerCloses() {
        model.setBlock(Linear.builder().setUnits(1).build());
        TrainbridgeConfig config = config().optWeightAverage(0.99);
        config.optOptimizer(Optimizer.adam().optLearningRateTracker(Tracker.fixed(0.1f)).build());
        float[] average = null;
        for (int steps : new int[] {10, 1}) {
            try (Trainer trainer = model.newTrainer(config)) {
                trainer.initialize(new Shape(1, 4));
                for (int step = 0; step < steps; step++) {
                    try (GradientCollector collector = trainer.newGradientCollector()) {
                        collector.backward(trainer.forward(new NDList(rows())).head().sum());
                    }
                    trainer.step();
                }
                if (average == null) {
                    Trainbridge.applyAverage(trainer);
                    average = all().toFloatArray();
                }
            }
        }
        assertArrayEquals(average, all().toFloatArray(), 0.11f);
    }

    @Test
    void whatCouldNotWorkIsRefusedAtOnce() {
        model.setBlock(Linear.builder().setUnits(1).build());
        assertThrows(
                IllegalArgumentException.class, () -> model.newTrainer(config().optCsvLog(folder)));
        assertThrows(IllegalArgumentException.class, () -> config().optWeightAverage(1));
        try (Trainer trainer = model.newTrainer(config())) {
            assertThrows(IllegalStateException.class, () -> Trainbridge.applyAverage(trainer));
        }
    }

    /** Returns each run's status, and the steps of its validation losses. */
    private List<String> mlflowRuns(String store) throws Exception {
        Path log = folder.resolve("runs.txt");
        Trainbridge.fromPython("djl_models:mlflow_runs", Map.of("uri", store, "log", "" + log))
                .initialize(model.getNDManager(), DataType.FLOAT32, new Shape(1, 4));
        return Files.readAllLines(log);
    }

    private float fit(TrainbridgeConfig config) throws Exception {
        try (Trainer trainer = trainer(config)) {
            Trainbridge.fit(trainer, 3, data(), data(), folder.resolve("run"), 1);
            return trainer.getTrainingResult().getValidateLoss();
        }
    }

    private Trainer trainer(TrainbridgeConfig config) {
        Engine.getEngine(Trainbridge.ENGINE_NAME).setRandomSeed(3);
        model.setBlock(
                new SequentialBlock()
                        .add(BatchNorm.builder().optMomentum(0.5f).build())
                        .add(Linear.builder().setUnits(1).build()));
        Optimizer sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.02f)).build();
        Trainer trainer =
                model.newTrainer(
                        config.optOptimizer(sgd)
                                .optDevices(new Device[] {Device.cpu(), Device.cpu()})
                                .addTrainingListeners(TrainingListener.Defaults.basic()));
        trainer.initialize(new Shape(1, 4));
        return trainer;
    }

    private NDArray all() {
        List<Parameter> parameters = model.getBlock().getParameters().values();
        return NDArrays.concat(
                new NDList(parameters.stream().map(each -> each.getArray().flatten()).toList()));
    }

    private NDArray rows() {
        return model.getNDManager().arange(64f).square().sin().reshape(16, 4);
    }

    private NDArray labels() {
        return rows().sum(new int[] {1}).add(3);
    }

    private Dataset data() {
        return new ArrayDataset.Builder()
                .setData(rows())
                .optLabels(labels())
                .setSampling(4, false)
                .build();
    }

    private static TrainbridgeConfig config() {
        return new TrainbridgeConfig(Loss.l2Loss());
    }

    private static TrainbridgeConfig stoppedAt(int batch) {
        TrainbridgeConfig config = config();
        config.addTrainingListeners(
                new TrainingListenerAdapter() {
                    private int seen;

                    @Override
                    public void onTrainingBatch(Trainer trainer, BatchData data) {
                        if (++seen > batch) {
                            throw new CancellationException();
                        }
                    }
                });
        return config;
    }

    private static Path onlyFileIn(Path place) throws Exception {
        try (Stream<Path> listed = Files.list(place)) {
            List<Path> files = listed.toList();
            assertEquals(1, files.size(), files::toString);
            return files.get(0);
        }
    }
}
