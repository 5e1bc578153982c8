package dev.trainbridge.nn;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import dev.trainbridge.Rig;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.inference.Predictor;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.GradientCollector;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.translate.NoopTranslator;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** A Python block that keeps a state, or writes its weights, does so as in a plain loop. */
class PythonStateTest {
    @TempDir private Path folder;

    @ParameterizedTest
    @ValueSource(
            strings = {
                "counter", "carried", "unsaved", "nested", "outside", "teacher", "replaced",
                "listed", "logged", "scripted", "encoder"
            })
    void devicesAndPredictorsMatchPlainPyTorch(String kind) throws Exception {
        assertMatches("PyTorch", kind, config(3));
    }

    @ParameterizedTest
    @ValueSource(strings = {"counter", "unsaved", "outside", "teacher", "replaced"})
    void devicesAndPredictorsMatchPlainGluon(String kind) throws Exception {
        assertMatches("MXNet", kind, config(3));
    }

    @Test
    void aSyncBatchNormIsSynchronisedInAnyCase() throws Exception {
        assertMatches("PyTorch", "synchronised", config(3).optSyncBatchNorm(false));
    }

    @Test
    void aCallThatRunsAgainForItsStatisticsCountsOnce() {
        Block counter = Block.fromPython("stateful_models:frozen_counter");
        Block network = new SequentialBlock().add(counter).add(Rig.network());
        try (Rig rig = new Rig("PyTorch", network, config(1))) {
            NDList x = new NDList(rig.rows(4));
            step(rig, x, true);
            step(rig, x, true);
            NDList counts = counter.forward(new ParameterStore(), x, false);
            assertEquals(2, counts.head().getFloat(0, 0));
        }
    }

    @ParameterizedTest
    @ValueSource(strings = {"made", "accumulated", "forward"})
    void aHookOnAParameterThatTrainsIsRefused(String when) {
        Block block = Block.fromPython("stateful_models:hooked", Map.of("when", when));
        try (Rig rig = new Rig("PyTorch", block, config(1))) {
            NDList x = new NDList(rig.rows(4));
            assertRefused(EngineException.class, "getGradient()", () -> step(rig, x, false));
            if (!when.equals("forward")) {
                block.getParameters().get("weight").freeze(true);
                step(rig, x, false);
            }
        }
    }

    /** A read before backward has the block run a second time, for its gradient. */
    private void assertMatches(String engine, String kind, DefaultTrainingConfig config)
            throws Exception {
        Path file = folder.resolve("predictions");
        Block.fromPython(
                "stateful_models:plain_loop",
                Map.of("engine", engine, "kind", kind, "file", file.toString()));
        List<String> lines = Files.readAllLines(file);
        float[] expected = new float[lines.size()];
        for (int i = 0; i < expected.length; i++) {
            expected[i] = Float.parseFloat(lines.get(i));
        }
        Block block =
                Block.fromPython("stateful_models:made", Map.of("engine", engine, "kind", kind));
        try (Rig rig = new Rig(engine, block, config);
                Predictor<NDList, NDList> predictor =
                        rig.model.newPredictor(new NoopTranslator())) {
            NDList x = new NDList(rig.manager.arange(36f).square().sin().reshape(9, 4));
            for (boolean reads : new boolean[] {false, true, false}) {
                step(rig, x, reads);
            }
            assertArrayEquals(expected, rig.trainer.evaluate(x).head().toFloatArray(), 1e-4f);
            assertArrayEquals(expected, predictor.predict(x).head().toFloatArray(), 1e-4f);
        }
    }

    private static void step(Rig rig, NDList x, boolean reads) {
        try (GradientCollector collector = rig.trainer.newGradientCollector()) {
            NDArray loss = rig.trainer.forward(x).head().sub(1).square().mean();
            if (reads) {
                loss.getFloat();
            }
            collector.backward(loss);
        }
        rig.trainer.step();
    }

    private static DefaultTrainingConfig config(int devices) {
        return Rig.config(Loss.l2Loss(), devices);
    }
}
