package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.MalformedModelException;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Blocks;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.recurrent.GRU;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.ParameterStore;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/**
 * Files of stacked recurrent layers, which DJL's engines read in different orders. Each stored file
 * was written by the release or engine that it is named after, ours on MXNet, after two epochs. The
 * numbers are what the writer predicted.
 */
class StackedLayersTest {
    private static final float[] OF_7F3DF7F = {1.1576962f, 1.3384824f, 1.3444765f, 1.3498449f};
    private static final float[] OF_BE3F110 = {0.97749954f, 1.0012356f, 1.0024261f, 0.9886127f};
    private static final float[] TWO_EPOCHS_ON = {1.8270298f, 1.8437848f, 1.8423032f, 1.8236169f};
    private static final float[] OF_MXNET = {0.76663125f, 0.7726832f, 0.77754563f, 0.7823622f};
    private static final float[] OF_PYTORCH = {1.3568718f, 1.2800813f, 1.2034371f, 1.1784644f};

    private Model model;
    @TempDir private Path folder;

    @AfterEach
    void close() {
        model.close();
        System.clearProperty("trainbridge.engine");
    }

    @ParameterizedTest
    @ValueSource(strings = {"PyTorch", "MXNet"})
    void anUnmarkedFileOpensWholeOnceItIsToldWhoSavedIt(String engine) throws Exception {
        assertOpens(engine, "7f3df7f", "trainbridge", OF_7F3DF7F);
        assertOpens(engine, "be3f110", "trainbridge", OF_BE3F110);
        assertOpens(engine, "mxnet", "MXNet", OF_MXNET);
        assertOpens(engine, "pytorch", "PyTorch", OF_PYTORCH);
    }

    @Test
    void anUnmarkedFileIsRefusedBeforeAnythingIsLoaded() {
        open("PyTorch");
        Exception refusal =
                assertThrows(
                        MalformedModelException.class, () -> model.load(stored("mxnet.params")));
        assertTrue(refusal.getMessage().contains("Map.of(\"savedBy\""), refusal.getMessage());
        assertFalse(model.getBlock().getParameters().valueAt(0).isInitialized());
        assertThrows(
                IllegalArgumentException.class,
                () -> model.load(stored("mxnet.params"), Map.of("savedBy", "me")));
    }

    @ParameterizedTest
    @ValueSource(strings = {"PyTorch", "MXNet"})
    void whatWeSaveOpensByItselfOnEitherEngine(String writer) throws Exception {
        open(writer);
        model.load(stored("mxnet.params"), Map.of("savedBy", "MXNet"));
        model.save(folder, "stacked");
        for (String reader : new String[] {"PyTorch", "MXNet"}) {
            open(reader);
            model.load(folder);
            assertArrayEquals(OF_MXNET, predictions(), 1e-5f);
            model.load(folder, "stacked", Map.of("savedBy", "MXNet")); // The mark outranks it.
            assertArrayEquals(OF_MXNET, predictions(), 1e-5f);
            assertEquals(Map.of(), model.getProperties());
        }
    }

    @Test
    void aRunOfAnEarlierReleaseGoesOnWithItsMomentsAndOnEitherEngine() throws Exception {
        Files.copy(stored("be3f110.safetensors"), folder.resolve("batch-000000004.safetensors"));
        try (Trainer trainer = trainer("MXNet")) {
            Trainbridge.fit(trainer, 2, data(), null, folder, 0);
            assertArrayEquals(OF_BE3F110, predictions(), 1e-5f);
            Trainbridge.fit(trainer, 3, data(), null, folder, 0);
        }
        try (Trainer trainer = trainer("PyTorch")) {
            Trainbridge.load(trainer, folder.resolve("batch-000000006.safetensors"));
            Trainbridge.fit(trainer, 1, data(), null);
        }
        assertArrayEquals(TWO_EPOCHS_ON, predictions(), 1e-4f);
    }

    private void assertOpens(String engine, String file, String savedBy, float[] expected)
            throws Exception {
        open(engine);
        model.load(stored(file + ".params"), Map.of("savedBy", savedBy));
        assertArrayEquals(expected, predictions(), 1e-5f, file);
    }

    private void open(String engine) {
        System.setProperty("trainbridge.engine", engine);
        Model earlier = model;
        model = Model.newInstance("stacked", Trainbridge.ENGINE_NAME);
        model.setBlock(
                new SequentialBlock()
                        .add(GRU.builder().setStateSize(2).setNumLayers(2).build())
                        .add(Blocks.batchFlattenBlock())
                        .add(Linear.builder().setUnits(1).build()));
        if (earlier != null) {
            earlier.close();
        }
    }

    private Trainer trainer(String engine) {
        open(engine);
        Optimizer adam = Optimizer.adam().optLearningRateTracker(Tracker.fixed(0.05f)).build();
        Trainer trainer =
                model.newTrainer(
                        new DefaultTrainingConfig(Loss.l2Loss())
                                .optOptimizer(adam)
                                .addTrainingListeners(TrainingListener.Defaults.basic()));
        trainer.initialize(new Shape(1, 3, 2));
        return trainer;
    }

    private NDArray rows() {
        return model.getNDManager().arange(24f).sin().reshape(4, 3, 2);
    }

    private Dataset data() {
        NDArray labels = model.getNDManager().arange(4f);
        return new ArrayDataset.Builder()
                .setData(rows())
                .optLabels(labels)
                .setSampling(2, false)
                .build();
    }

    private float[] predictions() {
        ParameterStore store = new ParameterStore(model.getNDManager(), false);
        return model.getBlock().forward(store, new NDList(rows()), false).head().toFloatArray();
    }

    private InputStream stored(String name) {
        return getClass().getResourceAsStream("/stacked/" + name);
    }
}
