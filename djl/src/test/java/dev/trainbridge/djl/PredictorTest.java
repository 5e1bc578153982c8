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
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.translate.NoopTranslator;
import java.lang.ref.Reference;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Predictors run at once, share their model's weights, and leave nothing behind. */
class PredictorTest {
    private static final Shape ROW = new Shape(1, 4);

    @TempDir private Path folder;

    @Test
    void predictorsOfTwoModelsRunAtOnceAndThoseOfOneShareItsWeights() throws Exception {
        Map<String, ?> ofSix = Map.of("name", folder.toString(), "size", 6);
        ExecutorService threads = Executors.newFixedThreadPool(6);
        try (Model first = python("meeting", ofSix);
                Model second = python("meeting", ofSix)) {
            List<Callable<String>> requests = new ArrayList<>();
            for (Model model : List.of(first, second)) {
                predict(model, 0);
                requests.addAll(Collections.nCopies(3, () -> Arrays.toString(predict(model, 1))));
            }
            Set<String> addresses = new HashSet<>();
            for (Future<String> answer : threads.invokeAll(requests)) {
                addresses.add(answer.get());
            }
            assertEquals(2, addresses.size());
        } finally {
            threads.shutdown();
        }
    }

    @Test
    void closingAModelFreesPythonsSideAtOnce() throws Exception {
        Path log = folder.resolve("census");
        List<Model> closed = new ArrayList<>(); // So that no collection in Java can help.
        for (int i = 0; i < 3; i++) {
            try (Model model = python("tracked", Map.of())) {
                closed.add(model);
                predict(model, 1);
                model.getNDManager().ones(new Shape(77, 77)).exp().add(1).sum().getFloat();
                python("census", Map.of("log", log.toString())).close();
                assertEquals(2, Collections.frequency(Files.readAllLines(log), "cpu 5929"));
            }
        }
        python("census", Map.of("log", log.toString())).close();
        assertEquals("0", Files.readAllLines(log).get(0));
        assertFalse(Files.readAllLines(log).contains("cpu 5929"));
        Reference.reachabilityFence(closed);
    }

    @Test
    void aPythonBlockThatEditsItsInputChangesNoArray() throws Exception {
        try (Model model = python("tracked", Map.of());
                Predictor<NDList, NDList> predictor = model.newPredictor(new NoopTranslator())) {
            NDArray large = model.getNDManager().ones(new Shape(2000, 4));
            float[] first = predictor.predict(new NDList(large)).head().toFloatArray();
            for (int i = 0; i < 3; i++) {
                assertArrayEquals(
                        first, predictor.predict(new NDList(large)).head().toFloatArray());
            }
        }
    }

    @Test
    void whatABlockHasMadeCanBeReadAfterThePrediction() throws Exception {
        NDArray[] inner = new NDArray[1];
        try (Model model = Model.newInstance("tested")) {
            model.setBlock(
                    new SequentialBlock()
                            .add(Linear.builder().setUnits(4).build())
                            .addSingleton(x -> (inner[0] = x.add(1)).mul(2)));
            model.getBlock().initialize(model.getNDManager(), DataType.FLOAT32, ROW);
            float[] output = predict(model, 1);
            model.getBlock().getParameters().values().forEach(each -> each.getArray().muli(3));
            assertArrayEquals(output, inner[0].mul(2).toFloatArray());
            assertEquals(3 * (output[0] - 2) + 2, predict(model, 1)[0], 1e-5f);
        }
    }

    private static Model python(String factory, Map<String, ?> arguments) {
        Model model = Model.newInstance("tested");
        model.setBlock(Trainbridge.fromPython("djl_models:" + factory, arguments));
        model.getBlock().initialize(model.getNDManager(), DataType.FLOAT32, ROW);
        return model;
    }

    private static float[] predict(Model model, float value) throws Exception {
        try (Predictor<NDList, NDList> predictor = model.newPredictor(new NoopTranslator())) {
            NDList input = new NDList(model.getNDManager().full(ROW, value));
            return predictor.predict(input).head().toFloatArray();
        }
    }
}
