package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.engine.EngineException;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDArrays;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.dataset.RandomAccessDataset;
import ai.djl.training.dataset.Sampler;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.function.BinaryOperator;
import java.util.logging.Logger;
import java.util.stream.LongStream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** A batch that does not fit gives the whole batch's update and results, or is refused. */
class PiecesTest {
    private static final Logger LOG = Logger.getLogger("dev.trainbridge");
    private static final Loss USUAL = Loss.softmaxCrossEntropyLoss();

    private final Model model = Model.newInstance("tested", Trainbridge.ENGINE_NAME);
    private final List<String> warnings = new ArrayList<>();

    @BeforeEach
    void listen() {
        LOG.setFilter(record -> !warnings.add(record.getMessage()));
    }

    @AfterEach
    void close() {
        leaveRoomFor(0);
        model.close();
        LOG.setFilter(null);
    }

    @ParameterizedTest
    @CsvSource({"1, 1, false", "2, 1, false", "1, 1, true", "2, 2, true"})
    void djlsBlocksAreTrainedAndValidatedInPieces(int devices, int accumulate, boolean masked)
            throws Exception {
        Loss loss =
                masked
                        ? lossOf((y, p) -> p.square().sum(new int[] {1}).mul(y).sum().div(y.sum()))
                        : USUAL;
        float[] whole = fit(tanh(), loss, 1, accumulate);
        leaveRoomFor(3);
        assertArrayEquals(whole, fit(tanh(), loss, devices, accumulate), 1e-5f);
        assertSaidOnce();
    }

    @Test
    void accumulatedBatchesGiveTheUpdateOfOneHoweverTheLossIsWritten() throws Exception {
        List<BinaryOperator<NDArray>> forms =
                List.of(
                        (y, p) -> p.square().sum().div(y.sum().maximum(1)),
                        (y, p) -> p.square().booleanMask(y.gt(0)).mean(),
                        (y, p) -> p.square().mean().mul(y.size(0)),
                        (y, p) -> p.norm().square().div(8));
        for (BinaryOperator<NDArray> form : forms) {
            List<float[]> weights = new ArrayList<>();
            for (int size : new int[] {12, 5}) {
                model.setBlock(Linear.builder().setUnits(1).optBias(false).build());
                Optimizer sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(1)).build();
                var config = new TrainbridgeConfig(lossOf(form)).optAccumulate(3);
                config.optOptimizer(sgd).optInitializer(Initializer.ONES, Parameter.Type.WEIGHT);
                try (Trainer trainer = model.newTrainer(config)) {
                    NDArray x = trainer.getManager().arange(12f).square().sin();
                    var data = new ArrayDataset.Builder().setData(x.reshape(12, 1));
                    data.optLabels(x.gt(0.1).toType(x.getDataType(), false));
                    trainer.initialize(new Shape(1, 1));
                    Trainbridge.fit(trainer, 1, data.setSampling(size, false).build(), null);
                    NDArray weight = model.getBlock().getParameters().valueAt(0).getArray();
                    weights.add(weight.toFloatArray());
                }
            }
            assertArrayEquals(weights.get(0), weights.get(1), 1e-4f, "form " + forms.indexOf(form));
        }
    }

    @Test
    void aLaterBatchOfAStepMayBeTheFirstThatDoesNotFit() throws Exception {
        float[] whole = fit(tanh(), USUAL, 1, 2, 3, 13);
        leaveRoomFor(3);
        assertArrayEquals(whole, fit(tanh(), USUAL, 1, 2, 3, 13), 1e-5f);
    }

    @Test
    void aPythonBlockIsAuditedAndThenTrainedInPieces() throws Exception {
        float[] whole = fit(crowded(100, false), USUAL, 1, 1);
        assertArrayEquals(whole, fit(crowded(100, false), USUAL, 2, 1), 1e-5f);
        assertArrayEquals(whole, fit(crowded(4, false), USUAL, 1, 1), 1e-5f);
        assertSaidOnce();
        assertRefused("statistics", () -> fit(crowded(4, true), USUAL, 1, 1));
    }

    @Test
    void whatPiecesWouldChangeIsRefusedWithItsCause() {
        leaveRoomFor(3);
        Block normalised = tanh().add(BatchNorm.builder().build());
        assertRefused("BatchNorm", () -> fit(normalised, USUAL, 1, 1));
        Loss ofAllRows = lossOf((y, p) -> p.softmax(0).square().sum());
        assertRefused("all the rows", () -> fit(tanh(), ofAllRows, 1, 1));
    }

    /** Returns the last weights, and then the results. */
    private float[] fit(Block first, Loss loss, int devices, int accumulate, int... sizes)
            throws Exception {
        model.setBlock(new SequentialBlock().add(first).add(Linear.builder().setUnits(3).build()));
        Optimizer sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.1f)).build();
        TrainbridgeConfig config = new TrainbridgeConfig(loss).optAccumulate(accumulate);
        config.optDevices(Collections.nCopies(devices, Device.cpu()).toArray(Device[]::new))
                .optOptimizer(sgd)
                .addEvaluator(new Accuracy())
                .addTrainingListeners(TrainingListener.Defaults.basic());
        try (Trainer trainer = model.newTrainer(config)) {
            Engine.getEngine(Trainbridge.ENGINE_NAME).setRandomSeed(1);
            trainer.initialize(new Shape(1, 4));
            Dataset data = sizes.length == 0 ? data(13, 13) : data(sizes);
            Trainbridge.fit(trainer, 2, data, data);
            NDList found = new NDList();
            for (Parameter parameter : model.getBlock().getParameters().values()) {
                found.add(parameter.getArray().flatten());
            }
            new TreeMap<>(trainer.getTrainingResult().getEvaluations())
                    .forEach((name, x) -> found.add(trainer.getManager().create(new float[] {x})));
            return NDArrays.concat(found).toFloatArray();
        }
    }

    /** Has batches of these sizes. */
    private Dataset data(int... sizes) {
        NDManager manager = model.getNDManager();
        List<List<Long>> batches = new ArrayList<>();
        long rows = 0;
        for (int size : sizes) {
            batches.add(LongStream.range(rows, rows += size).boxed().toList());
        }
        return new ArrayDataset.Builder()
                .setData(manager.arange(4f * rows).sin().reshape(rows, 4))
                .optLabels(manager.arange((float) rows).mod(3))
                .setSampling(
                        new Sampler() {
                            @Override
                            public Iterator<List<Long>> sample(RandomAccessDataset dataset) {
                                return batches.iterator();
                            }

                            @Override
                            public int getBatchSize() {
                                return sizes[0];
                            }
                        })
                .build();
    }

    private void assertSaidOnce() {
        assertEquals(1, warnings.size(), warnings::toString);
        assertTrue(warnings.get(0).contains("trained in pieces"), warnings::toString);
    }

    private static void assertRefused(String cause, Executable fit) {
        String message = assertThrows(EngineException.class, fit).getMessage();
        assertTrue(message.contains("cannot be run in pieces") && message.contains(cause), message);
    }

    private static SequentialBlock tanh() {
        return new SequentialBlock()
                .add(Linear.builder().setUnits(5).build())
                .add(Activation::tanh);
    }

    private static Block crowded(int rows, boolean normalises) {
        Engine.getEngine(Trainbridge.ENGINE_NAME).setRandomSeed(1);
        return Trainbridge.fromPython(
                "djl_models:crowded", Map.of("rows", rows, "normalises", normalises));
    }

    private void leaveRoomFor(int rows) {
        Trainbridge.fromPython("djl_models:room", Map.of("rows", rows))
                .initialize(model.getNDManager(), DataType.FLOAT32, new Shape(1, 4));
    }

    private static Loss lossOf(BinaryOperator<NDArray> formula) {
        return new Loss("own") {
            @Override
            public NDArray evaluate(NDList labels, NDList predictions) {
                return formula.apply(labels.head(), predictions.head());
            }
        };
    }
}
