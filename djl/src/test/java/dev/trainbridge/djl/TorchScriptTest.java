package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import ai.djl.Model;
import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.ParameterStore;
import ai.djl.training.Trainer;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.loss.Loss;
import ai.djl.translate.NoopTranslator;
import java.io.ByteArrayInputStream;
import java.io.DataInputStream;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** A script loads, edits its inputs and trains as on DJL's PyTorch engine. */
class TorchScriptTest extends WithAModel {
    @TempDir private Path folder;

    @Test
    void aScriptsInputsAreGroupedByTheirNames() throws Exception {
        model.load(scripts, "grouped");
        String[] names = "x.a other x.b.c l[] l[] t() t() n(2,1) n(2,1) d[0/k] d[1/k]".split(" ");
        NDArray[] inputs = new NDArray[names.length];
        Arrays.setAll(inputs, i -> named(names[i], manager.create(new double[] {i})));
        assertArrayEquals(
                new double[] {0, 2, 1, 3, 4, 5, 6, 7, 8, 9, 10},
                predict(inputs).head().toDoubleArray());
    }

    @Test
    void aScriptFromAStreamHasItsMethodsAndItsExtraFiles() throws Exception {
        try (InputStream stream = Files.newInputStream(scripts.resolve("scaled.pt"))) {
            model.load(stream, Map.of("extraFiles", "note.txt,absent"));
        }
        assertEquals(Map.of("note.txt", "h\u00e9llo", "absent", ""), model.getProperties());
        NDArray method = named("module_method:encode", manager.create(""));
        assertEquals(101, predict(ones(), method).head().getFloat(0, 0));
        assertRefused("\"decode\"", () -> predict(ones(), named("module_method:decode", method)));
    }

    @ParameterizedTest
    @ValueSource(strings = {"trainParam", "thawed", "reloaded"})
    void aScriptThatWasSavedFrozenAndPartlyInEvalModeTrains(String how) throws Exception {
        model.load(scripts, "fixed", Map.of("trainParam", how.equals("trainParam")));
        Block script = model.getBlock();
        if (how.equals("reloaded")) {
            model.save(folder, "saved");
            model.load(folder, "saved");
        }
        if (!how.equals("trainParam")) {
            script.freezeParameters(false);
        }
        try (Model outer = Model.newInstance("outer")) {
            outer.setBlock(new SequentialBlock().add(script));
            try (Trainer trainer = outer.newTrainer(new DefaultTrainingConfig(Loss.l2Loss()));
                    GradientCollector collector = trainer.newGradientCollector()) {
                NDArray x = manager.create(new float[] {1, 3}, new Shape(2, 1));
                NDArray y = trainer.forward(new NDList(x)).head();
                collector.backward(y.sum());
                assertArrayEquals(new float[] {-1, 1}, y.toFloatArray(), 1e-4f);
                NDArray bias = script.getParameters().get("1.bias").getArray();
                assertEquals(2, bias.getGradient().getFloat(0));
            }
        }
    }

    @Test
    void aFrozenScriptRuns() throws Exception {
        model.load(scripts, "frozen");
        assertEquals(4, predict(ones()).head().sum().getFloat());
    }

    @Test
    void aScriptKeepsItsStateAndEditsAnInputOfItsOwnType() throws Exception {
        model.load(scripts, "streaming");
        NDArray count = manager.create(new double[] {1 << 24});
        for (int call = 1; call <= 3; call++) {
            assertEquals(call, predict(ones(), count).singletonOrThrow().getFloat(0, 0));
            assertEquals((1 << 24) + call, count.getDouble(0));
        }
    }

    @ParameterizedTest
    @CsvSource({"editing,1,8", "editing,2,8", "hiding,2,4"})
    void inTrainingAScriptsEditReachesALayersOutput(String script, int devices, float rows)
            throws Exception {
        model.load(scripts, script, Map.of("trainParam", "true"));
        Block head = model.getBlock();
        Block layer = Linear.builder().setUnits(1).optBias(false).build();
        layer.setInitializer(Initializer.ONES, Parameter.Type.WEIGHT);
        model.setBlock(new SequentialBlock().add(layer).add(head));
        NDArray x = manager.create(new float[] {-1, 2, -3, 6}, new Shape(4, 1));
        try (Trainer trainer = trainer(devices)) {
            trainer.initialize(x.getShape());
            ParameterStore store = new ParameterStore(manager, false);
            try (GradientCollector collector = trainer.newGradientCollector()) {
                NDArray h = layer.forward(store, new NDList(x), true).head();
                NDArray earlier = h.mul(3);
                NDArray y = h.add(head.forward(store, new NDList(h), true).singletonOrThrow());
                collector.backward(y.sum());
                assertArrayEquals(new float[] {0, 4, 0, 12}, y.toFloatArray());
                assertArrayEquals(new float[] {-3, 6, -9, 18}, earlier.toFloatArray());
            }
            // Autograd does not see an edit through .data, so there the negative rows count too.
            assertArrayEquals(new float[] {2 * rows}, gradient());
            assertEquals(8, head.getParameters().valueAt(0).getArray().getGradient().getFloat(0));
        }
    }

    @Test
    void aScriptThatIsNotTrainingPassesNoGradientBack() throws Exception {
        model.load(scripts, "editing", Map.of("trainParam", "true"));
        NDList x = new NDList(manager.ones(new Shape(4, 1)));
        try (Trainer trainer = trainer(2);
                GradientCollector collector = trainer.newGradientCollector()) {
            ParameterStore store = new ParameterStore(manager, false);
            NDArray fixed = model.getBlock().forward(store, x, false).head();
            collector.backward(trainer.forward(x).head().add(fixed).sum());
            assertEquals(4, gradient()[0]);
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aScriptCarriesAStateFromStepToStep(boolean isParameter) throws Exception {
        model.load(scripts, "editing");
        NDArray state = manager.ones(new Shape(4, 1));
        if (isParameter) {
            Parameter.Builder frozen = Parameter.builder().setType(Parameter.Type.OTHER);
            DjlNetwork.adopt(frozen.setName("state").optArray(state).build());
        }
        try (Trainer trainer = trainer(2)) {
            for (int doubled = 2; doubled <= 8; doubled *= 2) {
                try (GradientCollector collector = trainer.newGradientCollector()) {
                    collector.backward(carry(trainer, state, state.zerosLike()).sum());
                }
                assertEquals(4 * doubled, gradient()[0]);
                trainer.step();
            }
        }
        assertArrayEquals(new float[] {8, 8, 8, 8}, state.toFloatArray());
    }

    @Test
    void aScriptsEditShowsInTheInputsThatShareItsElementsOrIsRefused() throws Exception {
        model.load(scripts, "editing");
        NDArray x = manager.ones(new Shape(2, 1));
        NDArray copy = x.duplicate();
        try (Trainer trainer = trainer(2);
                GradientCollector collector = trainer.newGradientCollector()) {
            assertEquals(2 + 1, carry(trainer, x, copy).getFloat(0, 0));
            assertEquals(4 + 4, carry(trainer, x, x).getFloat(0, 0));
            NDArray y = carry(trainer, x.get("0:1"), x.get("1:2"));
            collector.backward(y.sum());
            assertEquals(8 + 4, y.getFloat(0, 0));
            assertArrayEquals(new float[] {8, 4}, x.toFloatArray());
            assertArrayEquals(new float[] {1, 1}, copy.toFloatArray());

            assertRefused("same elements", () -> carry(trainer, x, x.get("0:1")));
            assertRefused("same elements", () -> carry(trainer, x.get("0:1"), x.transpose()));
            NDArray widen = named("module_method:widen", manager.create(""));
            assertRefused("its shape", () -> trainer.forward(new NDList(x, widen)));
            copy.setRequiresGradient(true);
            assertRefused("takes a gradient", () -> carry(trainer, copy, x));
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void anOutputThatIsAnInputSharesItsLaterEditsOrRefusesThem(boolean inTrainer) throws Exception {
        model.load(scripts, "editing");
        NDArray x = manager.create(new float[] {-1, 2, 3, -4}, new Shape(2, 2));
        NDArray share = named("module_method:share", manager.create(""));
        try (Trainer trainer = inTrainer ? trainer(2) : null) {
            NDList y = inTrainer ? trainer.evaluate(new NDList(x, share)) : predict(x, share);
            assertArrayEquals(new float[] {0, 3}, y.get("column").toFloatArray());
            assertRefused("a view of an input", () -> y.get("column").addi(1));
            y.get("same").addi(1);
            x.muli(2);
            for (NDArray each : List.of(x, y.get("same"), y.get("flat"))) {
                assertArrayEquals(new float[] {2, 6, 8, 2}, each.toFloatArray());
            }
            assertRefused("a view of an input", () -> y.get("column").toFloatArray());
        }
    }

    @Test
    void aScriptIsLoadedFromParametersAsDjlsPyTorchEngineSavesThem() throws Exception {
        model.load(scripts, "scaled");
        model.getBlock().getParameters().valueAt(0).getArray().muli(3);
        try (Predictor<NDList, NDList> predictor = model.newPredictor(new NoopTranslator())) {
            assertEquals(12, predictor.predict(new NDList(ones())).head().sum().getFloat());
            DataInputStream saved = savedByDjl("scaled.pt");
            model.getBlock().loadParameters(manager, saved);
            assertEquals(7, saved.read());
            assertEquals(4, predictor.predict(new NDList(ones())).head().sum().getFloat());
        }
        assertRefused(
                "another script",
                () -> model.getBlock().loadParameters(manager, savedByDjl("grouped.pt")));
        assertEquals(List.of(ones().getShape()), model.describeInput().values());
        assertEquals(List.of(ones().getShape()), model.describeOutput().values());
        assertFalse(model.getBlock().toString().isEmpty());
    }

    @ParameterizedTest
    @CsvSource({"half.bin,FLOAT16,1.0009766", "brain,BFLOAT16,1"})
    void aScriptOfAnyNameComputesInItsOwnSixteenBitsAndTrains(String file, DataType type, float y)
            throws Exception {
        model.load(scripts.resolve(file));
        NDArray x = ones().mul(1.001f);
        assertEquals(y, predict(x.toType(type, true)).head().getFloat(0, 0));
        try (Trainer trainer = trainer(1);
                GradientCollector collector = trainer.newGradientCollector()) {
            collector.backward(trainer.forward(new NDList(x)).head().sum());
            assertEquals(4 * y, gradient()[0]);
        }
    }

    private NDArray carry(Trainer trainer, NDArray state, NDArray x) {
        NDArray method = named("module_method:carry", manager.create(""));
        return trainer.forward(new NDList(state, x, method)).singletonOrThrow();
    }

    /** A script's block, and then a byte of the next one. */
    private static DataInputStream savedByDjl(String file) throws Exception {
        byte[] script = Files.readAllBytes(scripts.resolve(file));
        ByteBuffer saved = ByteBuffer.allocate(script.length + 10);
        saved.put((byte) 1).putLong(script.length).put(script).put((byte) 7);
        return new DataInputStream(new ByteArrayInputStream(saved.array()));
    }
}
