package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDArrays;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Any Python model gives what its real call gives. */
class PythonModelsTest extends WithAModel {
    @TempDir private Path folder;

    @ParameterizedTest
    @ValueSource(ints = {1, 3})
    void theNumberAndTheSizesOfOutputsFollowTheValues(int devices) throws Exception {
        python("Detector", Map.of());
        try (Trainer trainer = trainer(devices)) {
            for (float least : new float[] {-1, 0, -0.5f, 1}) {
                NDArray x = manager.linspace(least, 1.5f, 12).reshape(6, 2);
                float[] expected = x.get(x.gt(0.5f)).toFloatArray();
                long rows = x.max(new int[] {1}).gt(0.5f).countNonzero().getLong();
                for (NDList found : List.of(predict(x), trainer.evaluate(new NDList(x)))) {
                    assertEquals(rows, found.size());
                    assertEquals("scores", found.head().getName());
                    assertArrayEquals(expected, joined(found).toFloatArray());
                }
                try (GradientCollector collector = trainer.newGradientCollector()) {
                    collector.zeroGradients();
                    collector.backward(joined(trainer.forward(new NDList(x))).sum());
                }
                assertEquals(manager.create(expected).sum().getFloat(), gradient()[0], 1e-5f);
            }
        }
    }

    @Test
    void sizesThatHappenToFitTheRowsAreNotTakenForRows() {
        python("Confident", Map.of());
        try (Trainer trainer = trainer(3)) {
            for (float[] values : new float[][] {{1, 2, 3, 4, 5, 6}, {1, 2, 0, 0, 3, 0}}) {
                NDArray x = manager.create(values, new Shape(3, 2));
                NDArray found = trainer.evaluate(new NDList(x)).head();
                assertArrayEquals(x.get(x.gt(0)).toFloatArray(), found.toFloatArray());
            }
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void sizesMayFollowValuesThatNoKernelReads(boolean isScript) throws Exception {
        if (isScript) {
            model.load(scripts, "listing");
        } else {
            python("Listing", Map.of());
        }
        try (Trainer trainer = trainer(1)) {
            for (int size = 1; size < 4; size++) {
                NDList x = new NDList(manager.full(new Shape(2, 4), (float) size));
                assertEquals(new Shape(2, size), trainer.evaluate(x).head().getShape());
            }
        }
    }

    @Test
    void aPredictionIsOneCallAndANewShapeCopiesNothing() throws Exception {
        Path log = folder.resolve("log");
        python("Noting", Map.of("log", log.toString()));
        for (int rows = 1; rows <= 3; rows++) {
            assertEquals(5000L * rows, predict(manager.ones(new Shape(rows, 5000))).head().size());
        }
        assertEquals(List.of("copy", "call 1", "call 2", "call 3"), Files.readAllLines(log));
    }

    @Test
    void aTrainerLooksOnceAtEachShapeAndTheModelsStateTakesNoStepForIt() throws Exception {
        Path log = folder.resolve("log");
        python("Noting", Map.of("log", log.toString()));
        try (Trainer trainer = trainer(1)) {
            int step = 0;
            for (int rows : new int[] {2, 2, 3, 2, 3}) {
                NDList x = new NDList(manager.ones(new Shape(rows, 1)));
                assertEquals(++step, trainer.evaluate(x).head().getFloat(0, 0));
            }
        }
        assertEquals(2, Collections.frequency(Files.readAllLines(log), "copy"));
        assertEquals(2 + 5 + 2, Files.readAllLines(log).size());
    }

    @Test
    void rowsAreFoundOnAnyAxis() throws Exception {
        python("remembering", Map.of());
        NDArray x = manager.arange(48f).sin().reshape(6, 4, 2);
        try (Trainer trainer = trainer(3)) {
            NDList expected = predict(x);
            NDList found = trainer.evaluate(new NDList(x));
            for (int i = 0; i < 3; i++) {
                assertTrue(found.get(i).allClose(expected.get(i), 0, 1e-6, false));
            }
        }
    }

    @ParameterizedTest
    @CsvSource({"dropout,1", "dropout,3", "noise,3", "python,1"})
    void aGradientBelongsToTheOutputThatWasRead(String how, int devices) {
        python("Dropping", Map.of("how", how));
        try (Trainer trainer = trainer(devices)) {
            float[] earlier = null;
            for (int backwards = 1; backwards <= 2; backwards++) {
                float[] read;
                try (GradientCollector collector = trainer.newGradientCollector()) {
                    collector.zeroGradients();
                    NDArray y = trainer.forward(new NDList(manager.ones(new Shape(6, 64)))).head();
                    if (backwards == 2) {
                        collector.backward(y.sum());
                    }
                    read = y.sum(new int[] {0}).mul(backwards).toFloatArray();
                    collector.backward(y.sum());
                }
                assertArrayEquals(read, gradient(), 1e-5f);
                assertFalse(Arrays.equals(earlier, read));
                earlier = manager.create(read).mul(2).toFloatArray();
            }
        }
    }

    @Test
    void aGradientOfOtherOutputsIsRefused() {
        python("Dropping", Map.of("how", "its own generator"));
        try (Trainer trainer = trainer(1);
                GradientCollector collector = trainer.newGradientCollector()) {
            NDArray y = trainer.forward(new NDList(manager.ones(new Shape(6, 64)))).head();
            y.toFloatArray();
            assertRefused("its own generator", () -> collector.backward(y.sum()));
        }
    }

    @Test
    void theSeedFixesNewWeights() throws Exception {
        List<String> outputs = new ArrayList<>();
        for (int seed : new int[] {7, 7, 8}) {
            Engine.getInstance().setRandomSeed(seed);
            python("Projecting", Map.of());
            outputs.add(Arrays.toString(joined(predict(ones())).toFloatArray()));
        }
        assertEquals(List.of(0, 0, 2), outputs.stream().map(outputs::indexOf).toList());
    }

    @Test
    void aModelThatPythonMakesAgainHasTheSameUnsavedTensorsOrIsRefused() throws Exception {
        for (boolean isSeeded : new boolean[] {true, false}) {
            python("Projecting", Map.of("seeded", isSeeded));
            float[] before = joined(predict(ones())).toFloatArray();
            ProcessHandle python = ProcessHandle.current().children().findFirst().orElseThrow();
            python.destroyForcibly();
            python.onExit().get();
            if (isSeeded) {
                assertArrayEquals(before, joined(predict(ones())).toFloatArray());
            } else {
                assertRefused("any_models:Projecting", () -> predict(ones()));
            }
        }
    }

    @Test
    void onlyAPretrainedModelsWeightsAreSharded() {
        python("Scaled", Map.of());
        System.setProperty("trainbridge.shardWeights", "true");
        try {
            assertRefused("shards one block from Trainbridge.fromPretrained", () -> trainer(1));
        } finally {
            System.clearProperty("trainbridge.shardWeights");
        }
    }

    @Test
    void aFactoryMayBeADottedName() throws Exception {
        python("Scaled.made_by_a_method", Map.of());
        assertEquals(4, joined(predict(ones())).sum().getFloat());
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aWeightLearnsHoweverTheModelReachesIt(boolean isScript) throws Exception {
        if (isScript) {
            model.load(scripts, "stack");
        } else {
            python("Aliased", Map.of());
        }
        try (Trainer trainer = trainer(2);
                GradientCollector collector = trainer.newGradientCollector()) {
            collector.backward(trainer.forward(new NDList(ones().tile(0, 4))).head().sum());
            assertTrue(isScript ? gradient()[0] != 0 : gradient()[0] == 3 * 16);
        }
    }

    @Test
    void aModelTakesAnInputThatOnlyTheDevicesHoldSinceAReadBeforeIt() {
        Block python =
                Trainbridge.fromPython(
                        "torch.nn:Linear", Map.of("in_features", 8, "out_features", 1));
        model.setBlock(
                new SequentialBlock()
                        .add(Linear.builder().setUnits(8).build())
                        .addSingleton(z -> z.isNaN().any().getBoolean() ? z.zerosLike() : z)
                        .add(python));
        try (Trainer trainer = trainer(2)) {
            trainer.initialize(ones().getShape());
            try (GradientCollector collector = trainer.newGradientCollector()) {
                collector.backward(trainer.forward(new NDList(ones())).head().sum());
            }
            NDArray bias = python.getParameters().get("bias").getArray();
            assertEquals(ones().size(0), bias.getGradient().getFloat(0));
        }
    }

    private void python(String factory, Map<String, ?> arguments) {
        model.setBlock(Trainbridge.fromPython("any_models:" + factory, arguments));
        model.getBlock().initialize(manager, DataType.FLOAT32, new Shape(1, 4));
    }

    private static NDArray joined(NDList arrays) {
        return NDArrays.concat(arrays);
    }
}
