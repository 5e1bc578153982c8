package dev.trainbridge.training;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.Device;
import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.engine.GradientException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.BatchNorm;
import dev.trainbridge.nn.norm.Dropout;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.FixedPerVarTracker;
import dev.trainbridge.training.tracker.ParameterTracker;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.function.BiFunction;
import java.util.function.Supplier;
import java.util.stream.IntStream;

/** Loops that are written by hand. */
class GradientCollectorTest {
    private static final Loss LOSS = Loss.softmaxCrossEntropyLoss();

    private static NDArray lossOf(Rig rig, int rows) {
        return LOSS.evaluate(
                new NDList(rig.classes(rows)), rig.trainer.forward(new NDList(rig.rows(rows))));
    }

    private static void backward(Rig rig, Supplier<NDArray> target) {
        try (GradientCollector collector = rig.trainer.newGradientCollector()) {
            collector.backward(target.get());
        }
    }

    private static List<NDArray> arraysOf(Block block) {
        return block.getParameters().values().stream().map(Parameter::getArray).toList();
    }

    @OnBothEngines
    void backwardPassesAddUpAndGiveEasyTrainsUpdate(String engine) {
        try (Rig easy = new Rig(engine, 1);
                Rig rig = new Rig(engine, 3)) {
            easy.train(7);
            backward(rig, () -> lossOf(rig, 9));
            try (GradientCollector collector = rig.trainer.newGradientCollector()) {
                collector.zeroGradients();
                NDArray loss = lossOf(rig, 7);
                collector.backward(loss.mul(0.25));
                collector.backward(loss.mul(0.5));
            }
            backward(rig, () -> lossOf(rig, 7).mul(0.25));
            rig.trainer.step();
            assertArrayEquals(easy.weights(), rig.weights(), 1e-6f);
            assertRefused(GradientException.class, "no finished backward", rig.trainer::step);
        }
    }

    @OnBothEngines
    void reshapesThatUndoEachOtherChangeNoGradient(String engine) {
        try (Rig plain = new Rig(engine, 1);
                Rig rig = new Rig(engine, 3)) {
            plain.train(6);
            backward(
                    rig,
                    () -> {
                        NDArray logits = rig.trainer.forward(new NDList(rig.rows(6))).head();
                        NDArray again =
                                logits.reshape(6, 1, 3).reshape(18).reshape(6, 3).reshape(6, 3);
                        return LOSS.evaluate(new NDList(rig.classes(6)), new NDList(again));
                    });
            rig.trainer.step();
            assertArrayEquals(plain.weights(), rig.weights(), 1e-6f);

            NDArray bias = arraysOf(rig.model.getBlock()).get(3);
            backward(rig, () -> bias.reshape(3, 1).reshape(3));
            assertArrayEquals(new float[] {1, 1, 1}, bias.getGradient().toFloatArray());
        }
    }

    @OnBothEngines
    void theStepAppliesTheGradientsAsTheyWereReadAndEdited(String engine) {
        try (Rig rig = new Rig(engine, 3)) {
            backward(rig, () -> lossOf(rig, 7));
            List<NDArray> weights = arraysOf(rig.model.getBlock());
            List<NDArray> expected = new ArrayList<>();
            for (NDArray weight : weights) {
                try (NDArray gradient = weight.getGradient()) {
                    assertTrue(gradient.abs().sum().getFloat() > 0);
                    gradient.muli(expected.size());
                }
                expected.add(weight.sub(weight.getGradient().mul(0.3f)));
            }
            float[] first = weights.get(0).toFloatArray();
            rig.trainer.step();
            assertArrayEquals(first, weights.get(0).toFloatArray());
            IntStream.range(0, 4)
                    .forEach(
                            i ->
                                    assertArrayEquals(
                                            expected.get(i).toFloatArray(),
                                            weights.get(i).toFloatArray(),
                                            1e-6f));
            backward(rig, () -> lossOf(rig, 7));
            weights.get(1).getGradient().divi(0);
            assertRefused(GradientException.class, "NaN or infinity", rig.trainer::step);
        }
    }

    @OnBothEngines
    void lookingAtGradientsBetweenBatchesChangesNothing(String engine) {
        List<float[]> trained = new ArrayList<>();
        for (boolean looks : new boolean[] {false, true}) {
            Block block = new SequentialBlock().add(BatchNorm.builder().build()).add(Rig.network());
            try (Rig rig = new Rig(engine, block, Rig.config(LOSS, 2))) {
                for (int rows : new int[] {9, 4}) {
                    EasyTrain.trainBatch(rig.trainer, rig.batch(rig.rows(rows), rig.classes(rows)));
                    assertTrue(
                            !looks || arraysOf(block).get(0).getGradient().norm().getFloat() > 0);
                }
                rig.trainer.step();
                trained.add(rig.weights());
            }
        }
        assertArrayEquals(trained.get(0), trained.get(1), 1e-6f);
    }

    @OnBothEngines
    void aValueThatIsReadBeforeBackwardHasTheDropoutOfItsGradient(String engine) {
        Block block =
                new SequentialBlock()
                        .add(Linear.builder().setUnits(50).build())
                        .add(Dropout.builder().build());
        try (Rig rig = new Rig(engine, block, Rig.config(LOSS, 3));
                GradientCollector collector = rig.trainer.newGradientCollector()) {
            NDArray out = rig.trainer.forward(new NDList(rig.rows(7))).head();
            float[] survivors = out.neq(0).sum(new int[] {0}).mul(2f).toFloatArray();
            collector.backward(out);
            assertArrayEquals(
                    survivors, arraysOf(block).get(1).getGradient().toFloatArray(), 1e-6f);
        }
    }

    /**
     * Takes turns as a GAN does, with two trainers, or else with bare arrays and updates by hand.
     */
    private static float[] adversaries(String engine, int devices, boolean byHand) {
        Block maker =
                new SequentialBlock()
                        .add(Linear.builder().setUnits(4).build())
                        .add(Activation::tanh);
        try (Rig generator = new Rig(engine, maker, Rig.config(LOSS, devices));
                Rig judge = new Rig(engine, devices)) {
            generator.trainer.initialize(new Shape(1, 4));
            judge.trainer.initialize(new Shape(1, 4));
            if (byHand) {
                generator.trainer.close();
                judge.trainer.close();
            }
            BiFunction<Rig, NDArray, NDArray> forward =
                    (rig, x) ->
                            (byHand
                                            ? rig.model
                                                    .getBlock()
                                                    .forward(
                                                            new ParameterStore(),
                                                            new NDList(x),
                                                            true)
                                            : rig.trainer.forward(new NDList(x)))
                                    .head();
            for (Rig turn : List.of(judge, generator, judge, generator)) {
                try (GradientCollector collector =
                        judge.manager.getEngine().newGradientCollector()) {
                    if (byHand) {
                        collector.zeroGradients();
                    }
                    NDArray fake = forward.apply(generator, generator.rows(7));
                    collector.backward(
                            turn == judge
                                    ? forward.apply(judge, fake.stopGradient())
                                            .sub(forward.apply(judge, judge.rows(7)))
                                            .sin()
                                            .mean()
                                    : forward.apply(judge, fake).square().mean());
                }
                if (byHand) {
                    arraysOf(turn.model.getBlock()).forEach(w -> w.subi(w.getGradient().mul(0.3f)));
                } else {
                    turn.trainer.step();
                }
            }
            return judge.manager
                    .create(generator.weights())
                    .concat(judge.manager.create(judge.weights()))
                    .toFloatArray();
        }
    }

    @OnBothEngines
    void twoTrainersInOneLoopEachGetTheirOwnGradients(String engine) {
        assertArrayEquals(adversaries(engine, 1, true), adversaries(engine, 3, false), 1e-6f);
    }

    @OnBothEngines
    void oneBackwardPassCanServeTwoTrainers(String engine) {
        Block front = Linear.builder().setUnits(4).build();
        try (Rig first = new Rig(engine, front, Rig.config(LOSS, 2));
                Rig second = new Rig(engine, 3);
                Rig one =
                        new Rig(
                                engine,
                                new SequentialBlock()
                                        .add(Linear.builder().setUnits(4).build())
                                        .add(Rig.network()),
                                Rig.config(LOSS, 1))) {
            for (int step = 0; step < 2; step++) {
                one.train(7);
                backward(
                        first,
                        () ->
                                LOSS.evaluate(
                                        new NDList(first.classes(7)),
                                        second.trainer.forward(
                                                first.trainer.forward(new NDList(first.rows(7))))));
                first.trainer.step();
                second.trainer.step();
            }
            assertArrayEquals(
                    one.weights(),
                    one.manager
                            .create(first.weights())
                            .concat(one.manager.create(second.weights()))
                            .toFloatArray(),
                    1e-6f);
        }
    }

    @OnBothEngines
    void aBareArraysGradientStartsAfreshOnceItHasBeenUpdated(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray w = manager.create(new float[] {1, 2});
            assertRefused(IllegalStateException.class, "setRequiresGradient", w::getGradient);
            w.setRequiresGradient(true);
            List<NDArray> squares = new ArrayList<>();
            for (int step = 0; step < 2; step++) {
                try (GradientCollector collector = manager.getEngine().newGradientCollector()) {
                    squares.add(w.square());
                    collector.backward(squares.get(step));
                }
                w.subi(w.getGradient().div(4));
            }
            assertArrayEquals(new float[] {0.25f, 0.5f}, w.toFloatArray());
            assertArrayEquals(new float[] {1, 4}, squares.get(0).toFloatArray());
        }
    }

    @OnBothEngines
    void aLoopMayCallTheBlockItselfAndTheTrainerOnlyToStep(String engine) {
        try (Rig easy = new Rig(engine, 1);
                Rig rig = new Rig(engine, 2)) {
            Block block = rig.model.getBlock();
            block.initialize(rig.manager, DataType.FLOAT32, new Shape(1, 4));
            for (int rows : new int[] {7, 5}) {
                easy.train(rows);
                NDList x = new NDList(rig.rows(rows));
                NDList y = new NDList(rig.classes(rows));
                backward(rig, () -> LOSS.evaluate(y, block.forward(new ParameterStore(), x, true)));
                rig.trainer.step();
            }
            assertArrayEquals(easy.weights(), rig.weights(), 1e-6f);
        }
    }

    @OnBothEngines
    void whatIsReadAfterAnEarlierReadIsWhatBackwardSees(String engine) {
        Block block =
                new SequentialBlock()
                        .add(Linear.builder().setUnits(4).build())
                        .addSingleton(x -> x.sum().getFloat() > 1e9 ? x.neg() : x)
                        .add(BatchNorm.builder().build())
                        .add(Activation::tanh)
                        .add(Linear.builder().setUnits(1).build());
        try (Rig rig = new Rig(engine, block, Rig.config(LOSS, 2));
                GradientCollector collector = rig.trainer.newGradientCollector()) {
            NDArray out = rig.trainer.forward(new NDList(rig.rows(8))).head();
            float mean = out.mean().getFloat();
            collector.backward(out.square().mean().div(2));
            assertEquals(mean, arraysOf(block).get(7).getGradient().getFloat(0), 1e-6);
        }
    }

    @OnBothEngines
    void aWeightThatIsFrozenBeforeTheStepStays(String engine) {
        try (Rig rig = new Rig(engine, 2)) {
            backward(rig, () -> lossOf(rig, 7));
            float[] before = rig.weights();
            rig.model.getBlock().getParameters().valueAt(0).freeze(true);
            rig.trainer.step();
            assertEquals(24, Arrays.mismatch(before, rig.weights()));
        }
    }

    @OnBothEngines
    void listenersThatALoopCallsItselfCountItsBatches(String engine) {
        Loss loss = Loss.softmaxCrossEntropyLoss();
        var config = Rig.config(loss, 2).addTrainingListeners(TrainingListener.Defaults.basic());
        try (Rig rig = new Rig(engine, Rig.network(), config)) {
            Batch batch = rig.batch(rig.rows(7), rig.classes(7));
            NDList out = rig.trainer.forward(batch.getData());
            var told =
                    new TrainingListener.BatchData(
                            batch,
                            Map.of(Device.cpu(), batch.getLabels()),
                            Map.of(Device.cpu(), out));
            rig.trainer.notifyListeners(listener -> listener.onTrainingBatch(rig.trainer, told));
            rig.trainer.notifyListeners(listener -> listener.onEpoch(rig.trainer));
            assertEquals(
                    lossOf(rig, 7).getFloat(),
                    rig.trainer.getTrainingResult().getTrainLoss(),
                    1e-6);
        }
    }

    @OnBothEngines
    void mistakesAreNamed(String engine) {
        try (Rig rig = new Rig(engine, 2)) {
            NDArray outside = lossOf(rig, 4);
            GradientCollector collector = rig.trainer.newGradientCollector();
            try (collector) {
                assertRefused(
                        GradientException.class,
                        "inside this GradientCollector",
                        () -> collector.backward(outside));
                assertRefused(
                        IllegalStateException.class, "already", rig.trainer::newGradientCollector);
                assertRefused(IllegalStateException.class, "already", () -> rig.train(4));
                NDArray loss = lossOf(rig, 4);
                NDArray closed = loss.mul(2);
                closed.close();
                assertRefused(IllegalStateException.class, "is closed", () -> closed.add(1));
                collector.backward(loss);
                rig.trainer.step();
                assertRefused(
                        IllegalStateException.class,
                        "have changed since",
                        () -> collector.backward(loss));
            }
            assertRefused(
                    IllegalStateException.class,
                    "outside its GradientCollector",
                    () -> collector.backward(outside));
        }
    }

    @OnBothEngines
    void eachParameterCanHaveARateOfItsOwn(String engine) {
        Block block = Rig.network();
        String id = block.getParameters().valueAt(2).getId();
        ParameterTracker rates =
                FixedPerVarTracker.builder().setDefaultValue(0.1f).put(id, 0.7f).build();
        try (Rig rig =
                new Rig(
                        engine,
                        new SequentialBlock().add(BatchNorm.builder().build()).add(block),
                        Rig.config(LOSS, 2)
                                .optOptimizer(
                                        Optimizer.sgd().setLearningRateTracker(rates).build()))) {
            backward(rig, () -> lossOf(rig, 8));
            List<NDArray> weights = arraysOf(block);
            List<NDArray> expected =
                    weights.stream()
                            .map(w -> w.sub(w.getGradient().mul(w == weights.get(2) ? 0.7f : 0.1f)))
                            .toList();
            rig.trainer.step();
            IntStream.range(0, 4)
                    .forEach(
                            i ->
                                    assertArrayEquals(
                                            expected.get(i).toFloatArray(),
                                            weights.get(i).toFloatArray(),
                                            1e-6f));
        }
    }

    @OnBothEngines
    void aTrainersWeightsCanBeUpdatedByHand(String engine) {
        try (Rig easy = new Rig(engine, 1);
                Rig rig = new Rig(engine, 2)) {
            for (int rows : new int[] {7, 5}) {
                easy.train(rows);
                backward(rig, () -> lossOf(rig, rows));
                arraysOf(rig.model.getBlock()).forEach(w -> w.subi(w.getGradient().mul(0.3f)));
            }
            assertArrayEquals(easy.weights(), rig.weights(), 1e-6f);
        }
    }
}
