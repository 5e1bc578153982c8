package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.MalformedModelException;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.engine.EngineException;
import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.index.NDIndex;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.Block;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.nn.norm.Dropout;
import ai.djl.repository.zoo.Criteria;
import ai.djl.repository.zoo.ZooModel;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.ParameterStore;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.listener.TrainingListenerAdapter;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.translate.NoopTranslator;
import java.lang.reflect.Modifier;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.function.BinaryOperator;
import java.util.function.ObjIntConsumer;
import java.util.logging.Handler;
import java.util.logging.LogRecord;
import java.util.logging.Logger;
import java.util.logging.StreamHandler;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** What real DJL cannot be the yardstick of: the devices, the check, and our additions. */
class EngineTest {
    private static final Shape ROW = new Shape(1, 4);

    private final Model model = Model.newInstance("tested", Trainbridge.ENGINE_NAME);
    private final NDManager manager = model.getNDManager();
    private final NDArray x = manager.arange(52f).sin().reshape(13, 4);
    private final NDArray y = manager.arange(13f).mod(3);
    @TempDir private Path folder;

    @AfterEach
    void close() {
        model.close();
        Stream.of("devices", "precision", "graphs", "skipNonFinite", "syncBatchNorm", "split")
                .forEach(name -> System.clearProperty("trainbridge." + name));
    }

    @Test
    void theCpuListedThreeTimesIsThreeDevicesThatAllCompute() throws Exception {
        List<String[]> passes = witnessed(3);
        assertEquals(List.of("4", "4", "5"), passes.stream().map(p -> p[0]).sorted().toList());
        assertEquals(3, passes.stream().map(pass -> pass[2]).distinct().count());
    }

    @Test
    void aLoopThatCallsTheBlockItselfUsesEveryDevice() throws Exception {
        Path log = folder.resolve("log");
        Block block = Trainbridge.fromPython("djl_models:witness", Map.of("log", log.toString()));
        try (Trainer trainer = trainer(block, config(3))) {
            trainer.initialize(ROW);
            try (GradientCollector collector = manager.getEngine().newGradientCollector()) {
                NDList input = new NDList(x.reshape(13, 2, 2).div(2).reshape(-1, 4));
                NDList output = block.forward(new ParameterStore(manager, false), input, true);
                collector.backward(trainer.getLoss().evaluate(new NDList(y), output));
            }
            trainer.step();
        }
        Stream<String> rows = Files.readAllLines(log).stream().map(line -> line.split(" ")[0]);
        assertEquals(List.of("4", "4", "5"), rows.sorted().toList());
    }

    @Test
    void anEditThatCouldNotReachWhatSharesItsElementsIsRefused() {
        NDArray pretrained = manager.arange(8f);
        Block layer = Linear.builder().setUnits(1).optBias(false).build();
        layer.getParameters().valueAt(0).setArray(pretrained.get(":4").reshape(1, 4));
        try (Trainer trainer = trainer(layer, config(1))) {
            trainer.initialize(ROW);
            assertThrows(UnsupportedOperationException.class, () -> pretrained.muli(2));
        }
        assertThrows(UnsupportedOperationException.class, () -> y.broadcast(2, 13).muli(2));
        assertArrayEquals(new float[] {0, 1, 2, 3}, pretrained.get(":4").toFloatArray());
    }

    @Test
    void aViewFollowsAVariableThatIsFrozenThawedOrClosed() {
        NDArray w = manager.zeros(new Shape(2, 2));
        NDArray row = w.get(0);
        for (int edits = 1; edits <= 4; edits++) {
            boolean takesGradient = w.hasGradient();
            w.setRequiresGradient(!takesGradient);
            w.addi(1);
            w.setRequiresGradient(takesGradient);
            assertEquals(edits, row.getFloat(0));
            w.setRequiresGradient(!takesGradient);
            assertEquals(edits, row.getFloat(0));
        }
        w.setRequiresGradient(true);
        w.addi(1);
        w.close();
        assertEquals(5, row.getFloat(0));
    }

    @Test
    void anOutputThatIsAViewCanBeEditedOnceTheBlocksOwnArraysAreGone() {
        Block block =
                new SequentialBlock()
                        .add(Linear.builder().setUnits(1024).build())
                        .addSingleton(h -> h.mul(0).get(":, :2"));
        try (Trainer trainer = trainer(block, config(1))) {
            trainer.initialize(ROW);
            NDList tooManyToKeep = new NDList(manager.ones(new Shape(3000, 4)));
            NDArray output = trainer.evaluate(tooManyToKeep).head().addi(1);
            NDArray earlier = trainer.evaluate(new NDList(x)).head();
            NDArray row = earlier.get(0);
            trainer.evaluate(new NDList(x));
            row.addi(1);
            assertEquals(6000, output.sum().getFloat());
            assertEquals(2, earlier.sum().getFloat());
        }
    }

    @Test
    void outputsThatAreViewsOfOneLostArrayGoOnSharingItsElements() {
        List<NDArray> inner = new ArrayList<>();
        Block block =
                new SequentialBlock()
                        .add(Linear.builder().setUnits(4).build())
                        .add(
                                outputs -> {
                                    NDArray whole = outputs.head().mul(0);
                                    NDArray last = whole.get(":, 2:");
                                    inner.addAll(List.of(whole, last));
                                    NDArray first = whole.get(":, :1").broadcast(13, 3);
                                    return new NDList(whole.get(":, :2"), last.get(":, :1"), first)
                                            .addAll(new NDList(whole.get(":, 1:3")));
                                });
        try (Trainer trainer = trainer(block, config(1))) {
            trainer.initialize(ROW);
            inner.clear();
            NDList views = trainer.evaluate(new NDList(x));
            trainer.evaluate(new NDList(x));
            views.get(0).addi(1);
            views.get(3).get(0).addi(10);
            assertArrayEquals(new float[] {1, 11, 1, 1}, views.get(0).get(":2").toFloatArray());
            assertArrayEquals(new float[] {10, 0}, views.get(1).get(":2").toFloatArray());
            assertArrayEquals(new float[] {1, 1, 1}, views.get(2).get(0).toFloatArray());
            assertArrayEquals(new float[] {11, 10, 1, 0}, views.get(3).get(":2").toFloatArray());
            assertThrows(IllegalStateException.class, inner.get(0)::toFloatArray);
            assertThrows(IllegalStateException.class, inner.get(1)::toFloatArray);
        }
    }

    @Test
    void anOutputThatNoLossHasUsedOutlivesAPassThatIsTooLargeToKeep() {
        Block block =
                new SequentialBlock()
                        .add(Linear.builder().setUnits(1024).build())
                        .add(h -> new NDList(h.head().tanh(), h.head().get(":, :2").mul(0).add(3)));
        try (Trainer trainer = trainer(block, config(2))) {
            trainer.initialize(ROW);
            NDList outputs;
            try (GradientCollector collector = trainer.newGradientCollector()) {
                outputs = trainer.forward(new NDList(manager.ones(new Shape(3000, 4))));
                collector.backward(outputs.head().sum());
            }
            trainer.step();
            assertEquals(18000, outputs.get(1).sum().getFloat());
        }
    }

    @Test
    void threadsThatEditDifferentRowsOfOneArrayLoseNoEdit() throws Exception {
        NDArray variable = manager.zeros(new Shape(60, 5));
        variable.setRequiresGradient(true);
        NDArray viewed = manager.zeros(new Shape(300));
        List<NDArray> arrays =
                List.of(
                        manager.zeros(new Shape(60, 5)),
                        viewed.reshape(60, 5),
                        variable,
                        variable.getGradient());
        for (NDArray array : arrays) {
            onEachRowAtOnce(array, (whole, row) -> whole.get(row).addi(row));
            onEachRowAtOnce(array, (whole, row) -> whole.set(new NDIndex(row, 0), -row));
            onEachRowAtOnce(
                    array,
                    (whole, row) -> {
                        NDArray flat = whole.flatten();
                        flat.set(new NDIndex(5L * row + 1), 2 * row);
                        assertEquals(2 * row, whole.getFloat(row, 1));
                    });
        }
        NDArray expected =
                manager.arange(60f)
                        .reshape(60, 1)
                        .mul(manager.create(new float[] {-1, 2, 1, 1, 1}));
        for (NDArray array : new NDList(arrays).addAll(new NDList(viewed))) {
            assertArrayEquals(expected.toFloatArray(), array.toFloatArray(), 0);
        }
    }

    @Test
    void propertiesSetTheDevicesAndThePrecisionOfAProgramThatNamesOneDevice() throws Exception {
        System.setProperty("trainbridge.devices", "cpu:0,cpu:1");
        System.setProperty("trainbridge.precision", "bf16");
        System.setProperty("trainbridge.graphs", "true");
        assertEquals(
                List.of("6 torch.bfloat16", "7 torch.bfloat16"),
                witnessed(1).stream().map(pass -> pass[0] + " " + pass[3]).sorted().toList());
    }

    @Test
    void batchNormTakesTheWholeBatchUnlessEachDeviceIsToHaveItsOwn() {
        NDArray column = manager.create(new float[] {0, 2, 10, 12, 20, 22}, new Shape(6, 1));
        for (boolean synchronised : new boolean[] {true, false}) {
            if (!synchronised) {
                System.setProperty("trainbridge.syncBatchNorm", "false");
            }
            try (Trainer trainer = trainer(BatchNorm.builder().build(), config(3))) {
                NDArray expected =
                        synchronised
                                ? column.sub(11).div(Math.sqrt(406 / 6.0))
                                : manager.create(new float[] {-1, 1}).tile(3);
                NDArray normal = trainer.forward(new NDList(column)).head();
                assertArrayEquals(expected.toFloatArray(), normal.toFloatArray(), 1e-4f);
            }
        }
    }

    @Test
    void anEditThroughStopGradientReachesTheVariable() {
        NDArray w = manager.create(new float[] {1, 2});
        w.setRequiresGradient(true);
        NDArray early = w.stopGradient();
        for (int step = 0; step < 3; step++) {
            try (GradientCollector collector = manager.getEngine().newGradientCollector()) {
                collector.backward(w.square().sum());
            }
            w.stopGradient().subi(w.getGradient().mul(0.05)).muli(0.8 / 0.9);
        }
        assertArrayEquals(new float[] {0.512f, 1.024f}, w.toFloatArray(), 1e-6f);
        early.addi(1);
        assertArrayEquals(new float[] {1.512f, 2.024f}, w.toFloatArray(), 1e-6f);

        try (Trainer trainer = trainer(Linear.builder().setUnits(1).build(), config(3))) {
            trainer.initialize(ROW);
            trainer.forward(new NDList(x)).head().toFloatArray();
            model.getBlock()
                    .getParameters()
                    .values()
                    .forEach(p -> p.getArray().stopGradient().muli(0).addi(1));
            assertArrayEquals(
                    x.sum(new int[] {1}).add(1).toFloatArray(),
                    trainer.forward(new NDList(x)).head().toFloatArray(),
                    1e-5f);
        }
    }

    @Test
    void aBatchAndItsEvaluatorsTakeOneRunAndNoFetch() throws Exception {
        Path log = folder.resolve("log");
        Block block = Trainbridge.fromPython("djl_models:counted", Map.of("log", log.toString()));
        try (Trainer trainer = trainer(block, config(2).addEvaluator(new Accuracy()))) {
            trainer.initialize(ROW);
            EasyTrain.fit(trainer, 1, data(), null); // The block's outputs are known after it.
            Files.createFile(log);
            EasyTrain.fit(trainer, 1, data(), null);
            assertEquals(Collections.nCopies(3, "run"), Files.readAllLines(log));
            assertTrue(trainer.getTrainingResult().getTrainLoss() > 0);
        }
    }

    @Test
    void aHundredLooseOperationsTakeOneRun() throws Exception {
        Path log = folder.resolve("log");
        Trainbridge.fromPython("djl_models:counted", Map.of("log", log.toString()));
        Files.createFile(log);
        NDArray sum = manager.zeros(new Shape(2, 2));
        for (int i = 0; i < 50; i++) {
            sum = sum.add(i).transpose();
        }
        assertEquals(4 * 49 * 25, sum.sum().getFloat());
        assertEquals(List.of("run"), Files.readAllLines(log));
    }

    @Test
    void anArrayOnAGpuThatIsNotThereIsRefused() {
        try (NDManager absent = NDManager.newBaseManager(Device.gpu(77))) {
            List<Executable> uses =
                    List.of(
                            () -> absent.ones(ROW),
                            () -> x.toDevice(Device.gpu(77), false),
                            () -> model.newPredictor(new NoopTranslator(), Device.gpu(77)));
            for (Executable use : uses) {
                assertTrue(
                        assertThrows(EngineException.class, use).getMessage().contains("gpu:77"));
            }
        }
    }

    @Test
    void aStepWithoutFiniteGradientsIsRefusedWhateverTheOptimizer() throws Exception {
        Optimizer own = ownOptimizer();
        for (Optimizer optimizer : List.of(Optimizer.adam().build(), own)) {
            try (Trainer trainer = trainer(network(), config(2).optOptimizer(optimizer))) {
                trainer.initialize(ROW);
                float[] before = weights();
                assertRefused("no finished backward pass", trainer);
                backward(trainer, Float.NaN);
                assertRefused("NaN", trainer);
                backward(trainer, 0);
                assertRefused("all zero", trainer);
                assertArrayEquals(before, weights());
            }
            System.setProperty("trainbridge.skipNonFinite", "true");
            try (Trainer trainer = model.newTrainer(config(2).optOptimizer(optimizer))) {
                float[] before = weights();
                backward(trainer, Float.NaN);
                trainer.step();
                assertArrayEquals(before, weights());
            }
            System.clearProperty("trainbridge.skipNonFinite");
        }
    }

    @Test
    void twoBackwardPassesAdd() {
        try (Trainer trainer = trainer(network(), config(3))) {
            backward(trainer, 1);
            NDArray weight = model.getBlock().getParameters().valueAt(0).getArray();
            float[] twice = weight.getGradient().mul(2).toFloatArray();
            backward(trainer, 1);
            assertArrayEquals(twice, weight.getGradient().toFloatArray(), 1e-5f);
        }
    }

    @Test
    void accumulatedBatchesGiveTheUpdateOfOneWhateverTheLossDividesBy() throws Exception {
        List<BinaryOperator<NDArray>> losses =
                List.of(
                        (errors, labels) -> errors.mean(),
                        (errors, labels) -> errors.sum().div(labels.size()),
                        (errors, labels) -> errors.mul(0.01f),
                        (errors, labels) -> errors.mul(labels).sum().div(labels.sum()));
        for (var reduce : losses) {
            Loss loss =
                    new Loss("own") {
                        @Override
                        public NDArray evaluate(NDList labels, NDList predictions) {
                            NDArray errors = predictions.head().get(":, 0").sub(1).square();
                            return reduce.apply(errors, labels.head());
                        }
                    };
            assertArrayEquals(
                    fitted(new TrainbridgeConfig(loss), 13),
                    fitted(new TrainbridgeConfig(loss).optAccumulate(4), 5),
                    1e-5f);
        }
    }

    @Test
    void eachTrainerHasItsOwnClipAndLimitOnSteps() throws Exception {
        Optimizer own = ownOptimizer();
        Optimizer sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(1)).build();
        for (Optimizer optimizer : List.of(sgd, own)) {
            var config = new TrainbridgeConfig(Loss.l2Loss()).optClipGradNorm(1e-2f).optMaxSteps(1);
            Block layer = Linear.builder().setUnits(1).optBias(false).build();
            try (Trainer trainer = trainer(layer, config.optOptimizer(optimizer))) {
                trainer.initialize(ROW);
                NDArray before = manager.create(weights());
                assertThrows(
                        UnsupportedOperationException.class,
                        () -> EasyTrain.fit(trainer, 9, data(), null));
                Trainbridge.fit(trainer, 9, data(), null);
                assertEquals(1e-2f, before.sub(manager.create(weights())).norm().getFloat(), 1e-6f);
            }
        }
    }

    @Test
    void aFitThatIsStoppedInsideAnEpochGoesOnToTheSameWeights() throws Exception {
        float[] unbroken = fitted(folder.resolve("unbroken"), Integer.MAX_VALUE);
        Path run = folder.resolve("run");
        assertThrows(CancellationException.class, () -> fitted(run, 5));
        assertArrayEquals(unbroken, fitted(run, 5));
    }

    @Test
    void aCheckpointCarriesTheOptimizerToOtherDevices() throws Exception {
        Path file = folder.resolve("trainer.safetensors");
        try (Trainer trainer = trainer(network(), config(3))) {
            EasyTrain.fit(trainer, 2, data(), null);
            Trainbridge.save(trainer, file);
            backward(trainer, 1);
            trainer.step();
        }
        float[] expected = weights();
        try (Trainer trainer = trainer(network(), config(1))) {
            Trainbridge.load(trainer, file);
            backward(trainer, 1);
            trainer.step();
        }
        assertArrayEquals(expected, weights(), 1e-6f);
    }

    @Test
    void anOptimizerThatHasLostItsMomentsSaysSo() throws Exception {
        List<String> warnings = new ArrayList<>();
        Handler handler =
                new StreamHandler() {
                    @Override
                    public void publish(LogRecord line) {
                        warnings.add(line.getMessage());
                    }
                };
        Logger logger = Logger.getLogger("dev.trainbridge");
        logger.addHandler(handler);
        DefaultTrainingConfig config = config(1);
        try (Trainer trainer = trainer(network(), config)) {
            backward(trainer, 1);
            var first = model.getBlock().getParameters().valueAt(0);
            config.getOptimizer().update(first.getId(), first.getArray(), first.getArray().sin());
            int held = model.getNDManager().getManagedArrays().size();
            config.getOptimizer().update(first.getId(), first.getArray(), first.getArray());
            assertEquals(held, model.getNDManager().getManagedArrays().size());
            assertEquals(List.of(), warnings);
            trainer.step();
            assertTrue(warnings.get(0).contains("moments start from zero"));
        } finally {
            logger.removeHandler(handler);
        }
    }

    @Test
    void aPredictorAndATrainerFollowWeightsThatAreTrainedOrLoaded() throws Exception {
        Block block =
                Trainbridge.fromPython("native_models:normalised", Map.of("engine", "PyTorch"));
        try (Trainer trainer = trainer(block, config(2));
                Predictor<NDList, NDList> predictor = model.newPredictor(new NoopTranslator())) {
            EasyTrain.fit(trainer, 1, data(), null);
            model.save(folder, null);
            float[] saved = predictor.predict(new NDList(x)).head().toFloatArray();
            EasyTrain.fit(trainer, 1, data(), null);
            NDArray later = predictor.predict(new NDList(x)).head();
            assertTrue(later.allClose(trainer.evaluate(new NDList(x)).head(), 0, 1e-6, false));
            assertFalse(later.allClose(manager.create(saved, later.getShape())));
            model.load(folder);
            assertArrayEquals(saved, predictor.predict(new NDList(x)).head().toFloatArray());
            assertArrayEquals(saved, trainer.evaluate(new NDList(x)).head().toFloatArray(), 1e-6f);
        }
    }

    @Test
    void aScriptInAnotherBlockLearnsOnlyIfItIsLoadedToBeTrained() throws Exception {
        String file = folder.resolve("model.pt").toString();
        Trainbridge.fromPython("djl_models:scripted", Map.of("file", file));
        for (boolean learns : new boolean[] {false, true}) {
            Criteria<NDList, NDList> criteria =
                    Criteria.builder()
                            .setTypes(NDList.class, NDList.class)
                            .optModelPath(folder)
                            .optOption("trainParam", String.valueOf(learns))
                            .build();
            try (ZooModel<NDList, NDList> script = criteria.loadModel();
                    Predictor<NDList, NDList> predictor = script.newPredictor()) {
                assertEquals(
                        x.get(0).sum().getFloat(),
                        predictor.predict(new NDList(x)).head().getFloat(0, 0),
                        1e-5f);
                Block block = new SequentialBlock().add(script.getBlock()).add(network());
                try (Trainer trainer = trainer(block, config(2))) {
                    EasyTrain.fit(trainer, 1, data(), null);
                    assertEquals(learns, weights()[0] != 1);
                }
            }
        }
    }

    @Test
    void thePublicMethodsAreThoseThatWerePromised() {
        assertEquals(
                List.of(
                        "applyAverage/1",
                        "export/3",
                        "fit/4",
                        "fit/6",
                        "fromPretrained/3",
                        "fromPython/2",
                        "generate/3",
                        "getRank/1",
                        "load/2",
                        "pretrainedLoss/1",
                        "save/2",
                        "savePretrained/2"),
                Stream.of(Trainbridge.class.getDeclaredMethods())
                        .filter(method -> Modifier.isPublic(method.getModifiers()))
                        .map(method -> method.getName() + "/" + method.getParameterCount())
                        .sorted()
                        .toList());
    }

    @Test
    void badFilesDevicesAndPropertiesAreRefusedByName() throws Exception {
        Path file = Files.writeString(folder.resolve("tested-0000.params"), "something else");
        assertTrue(
                assertThrows(MalformedModelException.class, () -> model.load(folder))
                        .getMessage()
                        .contains("setBlock"));
        model.setBlock(network());
        assertThrows(MalformedModelException.class, () -> model.load(file));
        DefaultTrainingConfig absent = config(1).optDevices(new Device[] {Device.gpu(99)});
        assertTrue(
                assertThrows(EngineException.class, () -> model.newTrainer(absent))
                        .getMessage()
                        .contains("gpu:99"));
        System.setProperty("trainbridge.graphs", "yes");
        assertTrue(
                assertThrows(IllegalArgumentException.class, () -> model.newTrainer(config(1)))
                        .getMessage()
                        .contains("trainbridge.graphs"));
    }

    /** Runs nine steps, unless it is stopped in the one after so many of its own. */
    private float[] fitted(Path run, int most) throws Exception {
        Engine.getEngine(Trainbridge.ENGINE_NAME).setRandomSeed(3);
        TrainingListener stopping =
                new TrainingListenerAdapter() {
                    private int batches;

                    @Override
                    public void onTrainingBatch(Trainer trainer, BatchData batch) {
                        if (batches++ == most) {
                            throw new CancellationException();
                        }
                    }
                };
        Block block = network().add(Dropout.builder().build());
        try (Trainer trainer = trainer(block, config(2).addTrainingListeners(stopping))) {
            trainer.initialize(ROW);
            Trainbridge.fit(trainer, 3, data(), data(), run, 1);
            assertEquals(3, trainer.getTrainingResult().getEpoch());
        }
        return weights();
    }

    private float[] fitted(TrainbridgeConfig config, int rows) throws Exception {
        Engine.getEngine(Trainbridge.ENGINE_NAME).setRandomSeed(3);
        config.optOptimizer(Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.1f)).build())
                .optDevices(new Device[] {Device.cpu(), Device.cpu()})
                .addTrainingListeners(TrainingListener.Defaults.basic());
        try (Trainer trainer = trainer(network(), config)) {
            trainer.initialize(ROW);
            var data = new ArrayDataset.Builder().setData(x).optLabels(y).setSampling(rows, false);
            Trainbridge.fit(trainer, 2, data.build(), null);
        }
        return weights();
    }

    private List<String[]> witnessed(int devices) throws Exception {
        Path log = folder.resolve("log");
        Block block = Trainbridge.fromPython("djl_models:witness", Map.of("log", log.toString()));
        try (Trainer trainer = trainer(block, config(devices))) {
            Dataset whole =
                    new ArrayDataset.Builder()
                            .setData(x)
                            .optLabels(y)
                            .setSampling(13, false)
                            .build();
            EasyTrain.fit(trainer, 1, whole, null);
        }
        return Files.readAllLines(log).stream().map(line -> line.split(" ")).toList();
    }

    private void backward(Trainer trainer, float factor) {
        try (GradientCollector collector = trainer.newGradientCollector()) {
            collector.backward(trainer.forward(new NDList(x)).head().square().mean().mul(factor));
        }
    }

    private float[] weights() {
        return model.getBlock().getParameters().valueAt(0).getArray().toFloatArray();
    }

    private Dataset data() {
        return new ArrayDataset.Builder().setData(x).optLabels(y).setSampling(5, true).build();
    }

    private Trainer trainer(Block block, DefaultTrainingConfig config) {
        model.setBlock(block);
        return model.newTrainer(config);
    }

    private static void onEachRowAtOnce(NDArray array, ObjIntConsumer<NDArray> edit)
            throws Exception {
        List<Callable<Object>> edits = new ArrayList<>();
        for (int i = 0; i < array.size(0); i++) {
            int row = i;
            edits.add(Executors.callable(() -> edit.accept(array, row)));
        }
        ExecutorService threads = Executors.newFixedThreadPool(4);
        try {
            for (Future<Object> done : threads.invokeAll(edits)) {
                done.get();
            }
        } finally {
            threads.shutdown();
        }
    }

    private static void assertRefused(String reason, Trainer trainer) {
        String message = assertThrows(IllegalStateException.class, trainer::step).getMessage();
        assertTrue(message.contains(reason), message);
    }

    private static DefaultTrainingConfig config(int devices) {
        Tracker falling = Tracker.factor().setBaseValue(0.05f).setFactor(0.8f).build();
        return new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                .optDevices(Collections.nCopies(devices, Device.cpu()).toArray(Device[]::new))
                .optOptimizer(Optimizer.adam().optLearningRateTracker(falling).build())
                .addTrainingListeners(TrainingListener.Defaults.basic());
    }

    private static SequentialBlock network() {
        return new SequentialBlock()
                .add(Linear.builder().setUnits(6).build())
                .add(Activation::tanh)
                .add(Linear.builder().setUnits(3).build());
    }

    private static Optimizer ownOptimizer() {
        return new Optimizer(Optimizer.sgd()) {
            @Override
            public void update(String id, NDArray weight, NDArray gradient) {
                weight.subi(gradient);
            }
        };
    }
}
