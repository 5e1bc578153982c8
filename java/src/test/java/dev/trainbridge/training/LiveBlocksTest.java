package dev.trainbridge.training;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.index.NDIndex;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.LambdaBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.recurrent.LSTM;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.initializer.Initializer;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.listener.TrainingListenerAdapter;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import dev.trainbridge.util.PairList;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.function.BinaryOperator;
import java.util.function.Supplier;
import java.util.logging.Logger;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

/** Java code runs on every step, and sees the whole batch. */
class LiveBlocksTest {
    private static final Loss CROSS_ENTROPY = Loss.softmaxCrossEntropyLoss();

    private static Loss lossOf(BinaryOperator<NDArray> ofErrorsAndMask) {
        return new Loss("own") {
            @Override
            public NDArray evaluate(NDList labels, NDList predictions) {
                return ofErrorsAndMask.apply(
                        predictions.head().sub(labels.head()).square(), labels.get(1));
            }
        };
    }

    private static long graphsOf(Rig rig) {
        return Access.LOG.of(rig.trainer).session().graphsSent();
    }

    /** Returns the weights after three steps, which must be the same on one device and on three. */
    private static float[] assertAlikeOnAnyDevices(
            String engine, Supplier<Block> block, Loss loss) {
        List<float[]> trained = new ArrayList<>();
        for (int devices : new int[] {1, 3}) {
            try (Rig rig = new Rig(engine, block.get(), Rig.config(loss, devices))) {
                IntStream.of(7, 8, 7).forEach(rig::train);
                trained.add(rig.weights());
            }
        }
        assertArrayEquals(trained.get(0), trained.get(1), 1e-5f);
        return trained.get(0);
    }

    @OnBothEngines
    void aBlockRunsOnceForEachBatchOnTheCallersThreadAndANewScalarMakesNoNewGraph(String engine) {
        List<Thread> calls = new ArrayList<>();
        Block block =
                Rig.network()
                        .addSingleton(
                                x ->
                                        calls.add(Thread.currentThread())
                                                ? x.mul(1f / calls.size())
                                                : null);
        try (Rig rig = new Rig(engine, block, Rig.config(CROSS_ENTROPY, 2))) {
            rig.trainer.initialize(new Shape(1, 4));
            calls.clear();
            IntStream.of(8, 8, 7, 8, 7).forEach(rig::train);
            assertEquals(Collections.nCopies(5, Thread.currentThread()), calls);
            assertEquals(2, graphsOf(rig));
            IntStream.range(10, 138).forEach(rig::train);
            rig.train(8); // The cache is bounded.
            assertEquals(131, graphsOf(rig));
        }
    }

    @OnBothEngines
    void aBlockCanBranchOnAValueOfTheWholeBatch(String engine) {
        float[] read =
                assertAlikeOnAnyDevices(
                        engine,
                        () ->
                                Rig.network()
                                        .addSingleton(
                                                x ->
                                                        x.mean().getFloat() > x.max().getFloat()
                                                                ? x
                                                                : x.mul(x.abs().mean().getFloat())),
                        CROSS_ENTROPY);
        float[] recorded =
                assertAlikeOnAnyDevices(
                        engine,
                        () -> Rig.network().addSingleton(x -> x.mul(x.abs().mean().stopGradient())),
                        CROSS_ENTROPY);
        assertArrayEquals(recorded, read, 1e-5f);
    }

    @OnBothEngines
    void arraysThatABlockKeepsHaveTheValuesFromBeforeTheStep(String engine) {
        List<NDArray> seen = new ArrayList<>();
        Block block = Rig.network().addSingleton(x -> seen.add(x) ? x.mul(2) : null);
        try (Rig rig = new Rig(engine, block, Rig.config(CROSS_ENTROPY, 2))) {
            NDArray before = rig.trainer.evaluate(new NDList(rig.rows(5))).head().div(2);
            seen.clear();
            rig.train(5);
            assertArrayEquals(before.toFloatArray(), seen.get(0).toFloatArray(), 1e-6f);
            before = rig.trainer.evaluate(new NDList(rig.rows(5))).head().div(2);
            seen.clear();
            rig.train(5);
            seen.get(0).detach();
            rig.train(5);
            rig.train(5);
            assertArrayEquals(before.toFloatArray(), seen.get(0).toFloatArray(), 1e-6f);
            Rig.assertRefused(
                    IllegalStateException.class, "call detach()", seen.get(1)::toFloatArray);
        }
    }

    @OnBothEngines
    void stateThatABlockChangesInPlaceMovesOnceForEachBatch(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray sums = manager.zeros(new Shape(4));
            Block counting =
                    LambdaBlock.singleton(x -> sums.addi(x.sum(new int[] {0})) == null ? null : x);
            try (Rig rig =
                    new Rig(
                            engine,
                            new SequentialBlock().add(counting).add(Rig.network()),
                            Rig.config(CROSS_ENTROPY, 3))) {
                IntStream.of(7, 7, 7).forEach(rig::train);
                assertArrayEquals(
                        rig.rows(7).sum(new int[] {0}).mul(3).toFloatArray(),
                        sums.toFloatArray(),
                        1e-5f);
            }
        }
    }

    @OnBothEngines
    void aRunningMeanAndTheLossesThatALossKeepsOutlastTheirSteps(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            List<NDArray> values = new ArrayList<>();
            NDArray[] running = {manager.ones(new Shape(2))};
            Loss scaled =
                    lossOf(
                            (errors, mask) -> {
                                values.add(errors.mean());
                                running[0] =
                                        running[0]
                                                .mul(0.5)
                                                .add(values.get(values.size() - 1).stopGradient());
                                return values.get(values.size() - 1).div(running[0].sum());
                            });
            try (Rig rig = new Rig(engine, Rig.network(), Rig.config(scaled, 2))) {
                NDArray y = Rig.normal(rig.manager, 6, 3);
                float first =
                        rig.trainer
                                .evaluate(new NDList(rig.rows(6)))
                                .head()
                                .sub(y)
                                .square()
                                .mean()
                                .getFloat();
                for (int step = 0; step < 3; step++) {
                    rig.train(rig.rows(6), y, y);
                    rig.trainer.evaluate(new NDList(rig.rows(2)));
                }
                assertEquals(first, values.get(0).getFloat(), 1e-6);
                assertEquals(
                        values.stream()
                                .mapToDouble(NDArray::getFloat)
                                .reduce(1, (sofar, next) -> sofar / 2 + next),
                        running[0].getFloat(1),
                        1e-5);
            }
        }
    }

    @OnBothEngines
    void aLayerThatIsAddedLaterTrainsAndTheOthersKeepTheirMomentum(String engine) {
        List<float[]> trained = new ArrayList<>();
        for (boolean late : new boolean[] {false, true}) {
            SequentialBlock block = Rig.network();
            Block extra = Linear.builder().setUnits(3).build();
            extra.setInitializer(Initializer.ONES, Parameter.Type.WEIGHT);
            boolean[] on = {false};
            DefaultTrainingConfig config =
                    Rig.config(CROSS_ENTROPY, 2)
                            .optOptimizer(
                                    Optimizer.sgd()
                                            .setLearningRateTracker(Tracker.fixed(0.1f))
                                            .optMomentum(0.9f)
                                            .build());
            try (Rig rig = new Rig(engine, block, config)) {
                Block switched =
                        new SequentialBlock() {
                            @Override
                            protected NDList forwardInternal(
                                    ParameterStore store,
                                    NDList x,
                                    boolean training,
                                    PairList<String, Object> params) {
                                return on[0]
                                        ? super.forwardInternal(store, x, training, params)
                                        : x;
                            }
                        }.add(extra);
                if (!late) {
                    block.add(switched);
                }
                rig.train(6);
                rig.train(6);
                if (late) {
                    block.add(switched);
                }
                on[0] = true;
                rig.train(6);
                rig.train(6);
                trained.add(rig.weights());
            }
        }
        assertArrayEquals(trained.get(0), trained.get(1), 1e-6f);
        assertNotEquals(1, trained.get(1)[trained.get(1).length - 4]);
    }

    @OnBothEngines
    void aRecurrentStateHasTheOneDeviceShapeAndCanBeFedBack(String engine) {
        Block lstm = LSTM.builder().setStateSize(3).setNumLayers(2).optReturnState(true).build();
        try (Rig rig = new Rig(engine, lstm, Rig.config(CROSS_ENTROPY, 3))) {
            NDArray x = Rig.normal(rig.manager, 7, 6, 4);
            NDList whole = rig.trainer.evaluate(new NDList(x));
            NDList half = rig.trainer.evaluate(new NDList(x.get(":, :3")));
            assertEquals(new Shape(2, 7, 3), half.get(1).getShape());
            NDList rest =
                    rig.trainer.evaluate(new NDList(x.get(":, 3:"), half.get(1), half.get(2)));
            assertArrayEquals(whole.get(2).toFloatArray(), rest.get(2).toFloatArray(), 1e-6f);
        }
    }

    @OnBothEngines
    void evaluatorsAndListenersSeeTheWholeBatch(String engine) {
        Evaluator greatest =
                new Evaluator("greatest") {
                    @Override
                    public NDArray evaluate(NDList labels, NDList predictions) {
                        return predictions.head().max();
                    }
                };
        Evaluator counting = countingPositives();
        List<float[]> heard = new ArrayList<>();
        TrainingListener listener =
                new TrainingListenerAdapter() {
                    @Override
                    public void onTrainingBatch(Trainer trainer, BatchData data) {
                        data.getPredictions()
                                .values()
                                .forEach(each -> heard.add(each.head().toFloatArray()));
                    }
                };
        DefaultTrainingConfig config =
                Rig.config(CROSS_ENTROPY, 3)
                        .addEvaluator(greatest)
                        .addEvaluator(counting)
                        .addTrainingListeners(TrainingListener.Defaults.basic())
                        .addTrainingListeners(listener);
        try (Rig rig = new Rig(engine, Rig.network(), config)) {
            NDArray expected = rig.trainer.evaluate(new NDList(rig.rows(8))).head();
            rig.train(8);
            assertEquals(
                    expected.max().getFloat(),
                    greatest.getAccumulator(EvaluatorTrainingListener.TRAIN_EPOCH),
                    1e-6);
            assertEquals(
                    expected.gt(0).sum().getLong(),
                    counting.getAccumulator(EvaluatorTrainingListener.TRAIN_EPOCH));
            assertEquals(1, heard.size());
            assertArrayEquals(expected.toFloatArray(), heard.get(0), 1e-6f);
        }
    }

    @OnBothEngines
    void batchesOfOneStepCombineAsALossOfOnesOwnWouldOnThemAll(String engine) {
        List<BinaryOperator<NDArray>> forms =
                List.of(
                        (errors, mask) -> errors.sum().div(20),
                        (errors, mask) -> errors.sum().mul(0.3f / errors.size(0)),
                        (errors, mask) -> errors.mul(0.05f),
                        (errors, mask) -> errors.mean().add(1),
                        (errors, mask) -> errors.sum().neg(),
                        (errors, mask) -> errors.mean(new int[] {1}).sum(),
                        (errors, mask) -> errors.mean(new int[] {0}).mul(columns(errors)).sum(),
                        (errors, mask) -> errors.div(errors.size(0)).sum(new int[] {1}).sum(),
                        (errors, mask) ->
                                errors.mean(new int[] {0}).add(errors.sin().mean(new int[] {0})),
                        (errors, mask) -> errors.mul(mask).sum().div(mask.sum()).mul(2));
        for (BinaryOperator<NDArray> form : forms) {
            List<float[]> trained = new ArrayList<>();
            for (List<String> parts : List.of(List.of(":"), List.of(":5", "5:"))) {
                try (Rig rig = new Rig(engine, Rig.network(), Rig.config(lossOf(form), 2))) {
                    NDArray y = Rig.normal(rig.manager, 9, 3);
                    for (String part : parts) {
                        EasyTrain.trainBatch(
                                rig.trainer,
                                rig.batch(rig.rows(9).get(part), y.get(part), y.gt(0).get(part)));
                    }
                    rig.trainer.step();
                    trained.add(rig.weights());
                }
            }
            assertArrayEquals(trained.get(0), trained.get(1), 1e-5f, "form " + forms.indexOf(form));
        }
    }

    private static NDArray columns(NDArray like) {
        return like.getManager().create(new float[] {1, 2, 3});
    }

    @OnBothEngines
    void aLossIsCalledOnceForABatchAndItsMeanIsReportedAsOne(String engine) {
        int[] calls = {0};
        List<BinaryOperator<NDArray>> forms =
                List.of(
                        (errors, mask) -> errors.sum().div(errors.size(0) + 0 * calls[0]++),
                        (errors, mask) -> errors.mean(new int[] {0}).mul(columns(errors)).sum(),
                        (errors, mask) -> errors.mean(new int[] {0}).sqrt().sum());
        for (BinaryOperator<NDArray> form : forms) {
            Loss loss = lossOf(form);
            var config =
                    Rig.config(loss, 2).addTrainingListeners(TrainingListener.Defaults.basic());
            try (Rig rig = new Rig(engine, Rig.network(), config)) {
                NDArray y = Rig.normal(rig.manager, 3, 3);
                float mean = 0;
                for (int step = 0; step < 2; step++) {
                    rig.train(rig.rows(3), y, y.gt(0));
                    mean += loss.getAccumulator(EvaluatorTrainingListener.TRAIN_ALL) / 2;
                }
                assertEquals(
                        mean, loss.getAccumulator(EvaluatorTrainingListener.TRAIN_EPOCH), 1e-5);
            }
        }
        assertEquals(2, calls[0]);
    }

    @OnBothEngines
    void noiseInABlockIsFreshOnEveryBatchAndDeviceAndFollowsTheSeed(String engine) {
        Block block =
                new SequentialBlock()
                        .addSingleton(x -> x.add(x.getManager().randomNormal(x.getShape())));
        List<List<Float>> runs = new ArrayList<>();
        for (int run = 0; run < 2; run++) {
            Engine.getEngine(engine).setRandomSeed(5);
            try (Rig rig = new Rig(engine, block, Rig.config(CROSS_ENTROPY, 2))) {
                List<Float> drawn = new ArrayList<>();
                for (int batch = 0; batch < 2; batch++) {
                    NDArray noise =
                            rig.trainer
                                    .evaluate(new NDList(rig.manager.zeros(new Shape(2, 1))))
                                    .head();
                    drawn.addAll(List.of(noise.getFloat(0), noise.getFloat(1)));
                }
                runs.add(drawn);
            }
        }
        assertEquals(4, new HashSet<>(runs.get(0)).size());
        assertEquals(runs.get(0), runs.get(1));
    }

    @OnBothEngines
    void anyLossOfOnesOwnGivesTheOneDeviceUpdate(String engine) {
        List<BinaryOperator<NDArray>> forms =
                List.of(
                        (errors, mask) -> errors.mean(),
                        (errors, mask) -> errors.sum().div(errors.size(0)).add(1),
                        (errors, mask) ->
                                errors.sum().div(errors.getManager().create((float) errors.size())),
                        (errors, mask) -> errors.sum().div(20),
                        (errors, mask) -> errors.mul(0.05f),
                        (errors, mask) -> errors.mul(mask).sum().div(mask.sum()),
                        (errors, mask) -> errors.mean().sqrt(),
                        (errors, mask) ->
                                errors.matMul(errors.transpose()).logSoftmax(1).mul(mask).mean());
        for (BinaryOperator<NDArray> form : forms) {
            List<float[]> results = new ArrayList<>();
            for (int devices : new int[] {1, 3}) {
                Loss loss = lossOf(form);
                try (Rig rig =
                        new Rig(
                                engine,
                                Rig.network(),
                                Rig.config(loss, devices)
                                        .addTrainingListeners(TrainingListener.Defaults.basic()))) {
                    // The first device's rows are all padding.
                    NDList labels =
                            new NDList(
                                    Rig.normal(rig.manager, 7, 3),
                                    rig.manager.create(
                                            new float[] {0, 0, 0, 1, 0, 1, 1}, new Shape(7, 1)));
                    float expected =
                            loss.evaluate(labels, rig.trainer.evaluate(new NDList(rig.rows(7))))
                                    .sum()
                                    .getFloat();
                    rig.train(rig.rows(7), labels.get(0), labels.get(1));
                    assertEquals(
                            expected,
                            loss.getAccumulator(EvaluatorTrainingListener.TRAIN_ALL),
                            1e-5);
                    results.add(rig.weights());
                }
            }
            assertArrayEquals(results.get(0), results.get(1), 1e-5f, "form " + forms.indexOf(form));
        }
    }

    @OnBothEngines
    void anIndexThatTakesOneStepOfEachRowIsSplit(String engine) {
        Block block =
                new SequentialBlock()
                        .addSingleton(
                                x -> {
                                    NDArray rows = x.getManager().arange((int) x.size(0));
                                    NDArray last = x.get(":, :, 0").argMax(1);
                                    return x.get(new NDIndex("{}, {}", rows, last));
                                })
                        .add(Rig.network());
        Logger log = Logger.getLogger("dev.trainbridge");
        List<String> warnings = new ArrayList<>();
        log.setFilter(record -> warnings.add(record.getMessage()));
        try (Rig rig = new Rig(engine, block, Rig.config(CROSS_ENTROPY, 2));
                Rig plain = new Rig(engine, 1)) {
            NDArray x = Rig.normal(rig.manager, 11, 3, 4);
            long[] last = x.get(":, :, 0").argMax(1).toLongArray();
            NDList chosen =
                    new NDList(IntStream.range(0, 11).mapToObj(i -> x.get(i, last[i])).toList());
            rig.train(x, rig.classes(11));
            plain.train(NDArrays.stack(chosen), plain.classes(11));
            assertArrayEquals(plain.weights(), rig.weights(), 1e-6f);
            assertEquals(List.of(), warnings);
        } finally {
            log.setFilter(null);
        }
    }

    @Test
    void systemPropertiesSayHowToSplitUnlessTheConfigDoes() {
        System.setProperty("trainbridge.split", "always");
        System.setProperty("trainbridge.syncBatchNorm", "false");
        var config = Rig.config(CROSS_ENTROPY, 1).optSplit("auto").optSyncBatchNorm(true);
        try (Rig silent = new Rig("PyTorch", 1);
                Rig told = new Rig("PyTorch", Rig.network(), config)) {
            for (Rig rig : List.of(silent, told)) {
                Session session = Access.LOG.of(rig.trainer).session();
                assertEquals(rig == silent, session.settings().alwaysSplits());
                assertEquals(rig == told, session.synchronises());
            }
        } finally {
            System.clearProperty("trainbridge.split");
            System.clearProperty("trainbridge.syncBatchNorm");
        }
    }

    @OnBothEngines
    void frozenParametersStayAndSharedOnesAreOne(String engine) {
        Block shared = Linear.builder().setUnits(4).build();
        Block block = new SequentialBlock().add(shared).add(shared).add(Rig.network());
        try (Rig rig = new Rig(engine, block, Rig.config(CROSS_ENTROPY, 2))) {
            rig.train(6);
            NDArray weight = block.getParameters().get("02Linear_weight").getArray();
            float[] before = weight.toFloatArray();
            shared.freezeParameters(true);
            rig.train(6);
            assertArrayEquals(before, weight.toFloatArray());
            shared.freezeParameters(false);
            rig.train(6);
            assertNotEquals(before[0], weight.toFloatArray()[0]);
            NDList onHost =
                    block.forward(
                            new ParameterStore(rig.manager, false), new NDList(rig.rows(5)), false);
            assertArrayEquals(
                    onHost.head().toFloatArray(),
                    rig.trainer.evaluate(new NDList(rig.rows(5))).head().toFloatArray(),
                    1e-6f);
        }
    }

    /** It keeps its own accumulators. */
    private static Evaluator countingPositives() {
        return new Evaluator("counting") {
            @Override
            public NDArray evaluate(NDList labels, NDList predictions) {
                return predictions.head().gt(0).sum();
            }

            @Override
            public void resetAccumulator(String key) {
                totalInstances.put(key, 0L);
            }

            @Override
            public void updateAccumulator(String key, NDList labels, NDList predictions) {
                totalInstances.merge(key, evaluate(labels, predictions).getLong(), Long::sum);
            }

            @Override
            public float getAccumulator(String key) {
                return totalInstances.get(key);
            }
        };
    }
}
