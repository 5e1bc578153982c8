package dev.trainbridge.training;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.function.BinaryOperator;
import java.util.stream.IntStream;

class TracingTest {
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

    @OnBothEngines
    void aBlockIsTracedOncePerShapeOnTheCallersThreadAndTheCacheIsBounded(String engine) {
        List<Thread> calls = new ArrayList<>();
        Block block =
                Rig.network().add(inputs -> calls.add(Thread.currentThread()) ? inputs : null);
        try (Rig rig = new Rig(engine, block, Rig.config(CROSS_ENTROPY, 2))) {
            rig.trainer.initialize(new Shape(1, 4));
            calls.clear();
            IntStream.of(8, 8, 7, 8, 6).forEach(rig::train);
            assertEquals(Collections.nCopies(2, Thread.currentThread()), calls);
            IntStream.range(5, 140).forEach(half -> rig.train(2 * half));
            calls.clear();
            rig.train(8);
            assertEquals(1, calls.size());
        }
    }

    @OnBothEngines
    void readingAValueWhileTracingIsAnErrorThatSaysSo(String engine) {
        Block block = Rig.network().addSingleton(x -> x.mul(x.sum().getFloat()));
        try (Rig rig = new Rig(engine, block, Rig.config(CROSS_ENTROPY, 2))) {
            Rig.assertRefused(IllegalStateException.class, "are traced", () -> rig.train(4));
        }
    }

    @OnBothEngines
    void anArrayThatEscapesItsTraceIsRefused(String engine) {
        List<NDArray> kept = new ArrayList<>();
        try (Rig rig =
                new Rig(
                        engine,
                        Rig.network().addSingleton(x -> kept.add(x) ? x : null),
                        Rig.config(CROSS_ENTROPY, 1))) {
            rig.train(4);
            Rig.assertRefused(
                    IllegalStateException.class, "after that call", () -> kept.get(0).add(1));
        }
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
    void meansSumsAndMaskedMeansOfOnesOwnGiveTheOneDeviceUpdate(String engine) {
        List<BinaryOperator<NDArray>> forms =
                List.of(
                        (errors, mask) -> errors.mean(),
                        (errors, mask) -> errors.sum().div(errors.size(0)).add(1),
                        (errors, mask) ->
                                errors.sum().div(errors.getManager().create((float) errors.size())),
                        (errors, mask) -> errors.sum().div(20),
                        (errors, mask) -> errors.mul(0.05f),
                        (errors, mask) -> errors.mul(mask).sum().div(mask.sum()));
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
}
