package dev.trainbridge.nn;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.GradientCollector;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.loss.Loss;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

class FromPythonTest {
    private static final Loss LOSS = Loss.softmaxCrossEntropyLoss();

    private static Block factory(String name, String engine) {
        return Block.fromPython("native_models:" + name, Map.of("engine", engine));
    }

    private static NDArray named(String name, NDArray array) {
        array.setName(name);
        return array;
    }

    /** The mask comes first, so only the names can tell the model which is which. */
    private static NDList tokens(NDManager manager) {
        return new NDList(
                named("mask", manager.create(new float[][] {{1, 1}, {1, 0}, {0, 1}})),
                named("ids", manager.create(new long[][] {{0, 4}, {2, 3}, {1, 4}})));
    }

    @OnBothEngines
    void namedInputsAndArgumentsReachTheModel(String engine) {
        Block block = Block.fromPython("native_models:bag", Map.of("engine", engine, "scale", 7));
        try (Rig rig = new Rig(engine, block, Rig.config(LOSS, 2))) {
            assertArrayEquals(
                    new float[] {-2, 0, 2, -1, 0, 1, 5, 6, 7},
                    rig.trainer.evaluate(tokens(rig.manager)).head().toFloatArray(),
                    1e-5f);
        }
    }

    @Test
    @Tag("engine")
    void bothEnginesOnAnyDevicesMakeOneUpdate() {
        List<float[]> trained = new ArrayList<>();
        for (String engine : List.of("PyTorch", "MXNet")) {
            for (int devices : new int[] {1, 2}) {
                try (Rig rig = new Rig(engine, factory("bag", engine), Rig.config(LOSS, devices))) {
                    NDList labels = new NDList(rig.classes(3));
                    EasyTrain.trainBatch(
                            rig.trainer,
                            new Batch(
                                    rig.manager, tokens(rig.manager), labels, 3, null, null, 0, 0));
                    rig.trainer.step();
                    trained.add(rig.weights());
                }
            }
        }
        assertNotEquals(-1, trained.get(0)[0], 1e-2);
        trained.forEach(weights -> assertArrayEquals(trained.get(0), weights, 1e-6f));
    }

    @OnBothEngines
    void aBlockThatMixesRowsSeesThemAllUnlessItIsAlwaysToBeSplit(String engine) {
        List<float[]> trained = new ArrayList<>();
        var always = Rig.config(LOSS, 2).optSplit("always");
        for (var config : List.of(Rig.config(LOSS, 1), Rig.config(LOSS, 2), always)) {
            Block block = new SequentialBlock().add(factory("centring", engine)).add(Rig.network());
            try (Rig rig = new Rig(engine, block, config)) {
                rig.train(8);
                trained.add(rig.weights());
            }
        }
        assertArrayEquals(trained.get(0), trained.get(1), 1e-6f);
        assertNotEquals(trained.get(0)[0], trained.get(2)[0], 1e-5f);
    }

    @OnBothEngines
    void aFrozenPythonBlockFeedsJavaLayersAndKeepsItsWeights(String engine) {
        Block base = factory("normalised", engine);
        Block network = new SequentialBlock().add(base).add(Linear.builder().setUnits(3).build());
        try (Rig rig = new Rig(engine, network, Rig.config(LOSS, 2))) {
            rig.trainer.initialize(new Shape(2, 4));
            base.freezeParameters(true);
            NDArray frozen = base.getParameters().get("1.weight").getArray();
            NDArray head = network.getParameters().get("02Linear_weight").getArray();
            NDList before = new NDList(frozen.duplicate(), head.duplicate());
            rig.train(8);
            assertTrue(frozen.contentEquals(before.get(0)));
            assertFalse(head.allClose(before.get(1)));
        }
    }

    @OnBothEngines
    void batchStatisticsComeHomeAveragedOverTheDevices(String engine) {
        Block block = factory("normalised", engine);
        try (Rig rig = new Rig(engine, block, Rig.config(LOSS, 2))) {
            rig.train(8);
            assertArrayEquals(
                    rig.rows(8).mean(new int[] {0}).mul(0.1).toFloatArray(),
                    block.getParameters().get("0.running_mean").getArray().toFloatArray(),
                    1e-6f);
        }
    }

    @Test
    @Tag("engine")
    void theModelGetsTheCopyThatAReshapeMakes() {
        Block block =
                new SequentialBlock()
                        .addSingleton(x -> x.swapAxes(1, 2).reshape(2, 4).reshape(2, 2, 2))
                        .add(Block.fromPython("native_models:viewing"));
        try (Rig rig = new Rig("PyTorch", block, Rig.config(LOSS, 1))) {
            NDList x = new NDList(rig.manager.arange(8f).reshape(2, 2, 2));
            assertArrayEquals(
                    new float[] {0, 2, 1, 3, 4, 6, 5, 7},
                    rig.trainer.evaluate(x).head().toFloatArray());
        }
    }

    @OnBothEngines
    void aGradientBelongsToTheOutputThatWasRead(String engine) {
        try (Rig rig = new Rig(engine, factory("dropping", engine), Rig.config(LOSS, 2));
                GradientCollector collector = rig.trainer.newGradientCollector()) {
            NDArray x = rig.manager.ones(new Shape(4, 16));
            x.setRequiresGradient(true);
            NDArray y = rig.trainer.forward(new NDList(x)).head();
            float[] read = y.toFloatArray();
            collector.backward(y.sum());
            assertArrayEquals(read, x.getGradient().toFloatArray());
            assertEquals(0, y.min().getFloat());
        }
    }

    @OnBothEngines
    void mistakesAreNamed(String engine) {
        assertRefused(EngineException.class, "module:function", () -> Block.fromPython("absent"));
        assertRefused(
                EngineException.class, "'engine'", () -> Block.fromPython("native_models:bag"));
        String other = engine.equals("MXNet") ? "PyTorch" : "MXNet";
        try (Rig rig = new Rig(engine, factory("normalised", other), Rig.config(LOSS, 1))) {
            assertRefused(EngineException.class, "Name the other engine", () -> rig.train(4));
        }
        try (Rig rig = new Rig(engine, factory("bag", engine), Rig.config(LOSS, 1))) {
            NDList inputs = tokens(rig.manager);
            inputs.head().setName("masks");
            assertRefused(DataException.class, "'masks'", () -> rig.trainer.evaluate(inputs));
        }
    }
}
