package dev.trainbridge.internal.params;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.Model;
import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Blocks;
import dev.trainbridge.nn.ParallelBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.convolutional.Conv2d;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.pooling.Pool;
import dev.trainbridge.nn.recurrent.GRU;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.listener.SaveModelTrainingListener;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import java.io.ByteArrayInputStream;
import java.io.FileNotFoundException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.stream.DoubleStream;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class ParamsFileTest {
    private static final Path FROM_DJL = Path.of("tests/jvm/djl-programs");
    private static final Path STACKED = Path.of("djl/src/test/resources/stacked");
    private static final Loss LOSS = Loss.softmaxCrossEntropyLoss();

    @TempDir Path folder;

    private static Block conv(int filters) {
        return Conv2d.builder()
                .setKernelShape(new Shape(3, 3))
                .optPadding(new Shape(1, 1))
                .setFilters(filters)
                .build();
    }

    private static Rig residual(String engine, int filters) {
        Block branch =
                new SequentialBlock().add(conv(filters)).add(Activation.reluBlock()).add(conv(4));
        Block block =
                new SequentialBlock()
                        .add(conv(4))
                        .add(Pool.maxPool2dBlock(new Shape(2, 2)))
                        .add(
                                new ParallelBlock(
                                        paths ->
                                                new NDList(
                                                        paths.get(0)
                                                                .head()
                                                                .add(paths.get(1).head())),
                                        List.of(branch, Blocks.identityBlock())))
                        .add(Pool.globalAvgPool2dBlock())
                        .add(Blocks.batchFlattenBlock())
                        .add(Linear.builder().setUnits(3).build());
        return new Rig(engine, block, Rig.config(LOSS, 2));
    }

    @OnBothEngines
    void theFileThatRealDjlWroteGivesDjlsOutputs(String engine) throws Exception {
        try (Rig rig = residual(engine, 4)) {
            rig.model.load(FROM_DJL, "residual");
            double[] values =
                    DoubleStream.generate(new Random(2)::nextGaussian).limit(256).toArray();
            NDArray x = rig.manager.create(values, new Shape(2, 2, 8, 8));
            assertArrayEquals(
                    new float[] {
                        -0.459944f, -0.162421f, 0.571487f, -0.413720f, -0.214939f, 0.541676f
                    },
                    rig.trainer.evaluate(new NDList(x)).head().toFloatArray(),
                    1e-5f);
        }
    }

    @OnBothEngines
    void stackedLayersOpenWholeOnceItIsKnownWhoSavedThem(String engine) throws Exception {
        Path ours = STACKED.resolve("7f3df7f.params");
        float[] ofMxnet = {0.76663125f, 0.7726832f, 0.77754563f, 0.7823622f};
        try (Model model = Model.newInstance("stacked", engine)) {
            model.setBlock(
                    new SequentialBlock()
                            .add(GRU.builder().setStateSize(2).setNumLayers(2).build())
                            .add(Blocks.batchFlattenBlock())
                            .add(Linear.builder().setUnits(1).build()));
            assertRefused(MalformedModelException.class, "savedBy", () -> model.load(ours));
            assertFalse(model.getBlock().isInitialized());
            model.load(ours, null, Map.of("savedBy", "trainbridge"));
            assertPredicts(model, 1.1576962f, 1.3384824f, 1.3444765f, 1.3498449f);
            model.load(STACKED.resolve("mxnet.params"), null, Map.of("savedBy", "MXNet"));
            assertPredicts(model, ofMxnet);
            model.save(folder, null);
            model.load(folder);
            assertPredicts(model, ofMxnet);
        }
    }

    private static void assertPredicts(Model model, float... expected) {
        NDList rows = new NDList(model.getNDManager().arange(24f).sin().reshape(4, 3, 2));
        ParameterStore store = new ParameterStore(model.getNDManager(), false);
        float[] found = model.getBlock().forward(store, rows, false).head().toFloatArray();
        assertArrayEquals(expected, found, 1e-5f);
    }

    @OnBothEngines
    void aRunningTrainerGoesOnFromTheEpochThatIsLoaded(String engine) throws Exception {
        try (Rig rig = new Rig(engine, 2)) {
            List<float[]> saved = new ArrayList<>();
            for (int epoch = 0; epoch < 2; epoch++) {
                rig.train(8);
                rig.model.setProperty("note", "of " + epoch);
                rig.model.save(folder.resolve("new"), null);
                saved.add(rig.weights());
            }
            rig.train(8);
            rig.model.load(folder.resolve("new"));
            assertArrayEquals(saved.get(1), rig.weights());
            rig.model.load(folder.resolve("new"), "rig", Map.of("epoch", 0));
            assertEquals("of 0", rig.model.getProperty("note"));
            rig.train(8);
            assertArrayEquals(saved.get(1), rig.weights());
        }
    }

    @OnBothEngines
    void theListenerSavesEveryFewEpochsAndAtTheEnd(String engine) throws Exception {
        TrainingListener saving = new SaveModelTrainingListener(folder.toString(), "net", 2);
        try (Rig rig =
                new Rig(engine, Rig.network(), Rig.config(LOSS, 2).addTrainingListeners(saving))) {
            EasyTrain.fit(
                    rig.trainer,
                    3,
                    new ArrayDataset.Builder()
                            .setData(rig.rows(8))
                            .optLabels(rig.classes(8))
                            .setSampling(4, true)
                            .build(),
                    null);
        }
        assertEquals(Set.of("net-0002.params", "net-0003.params"), Set.of(folder.toFile().list()));
    }

    @OnBothEngines
    void anotherNetworksFileIsRefusedAndLoadsNothing(String engine) {
        try (Rig wider = residual(engine, 5);
                Rig other = new Rig(engine, 1)) {
            assertRefused(
                    MalformedModelException.class,
                    "(4, 4, 3, 3) there, but (5, 4, 3, 3) here",
                    () -> wider.model.load(FROM_DJL, "residual"));
            assertTrue(
                    wider.model.getBlock().getParameters().values().stream()
                            .noneMatch(Parameter::isInitialized));
            assertRefused(
                    MalformedModelException.class,
                    "a Linear of version 4",
                    () -> other.model.load(FROM_DJL, "residual"));
            assertRefused(
                    FileNotFoundException.class,
                    "rig-0000.params",
                    () -> other.model.load(FROM_DJL));
        }
    }

    @Test
    @Tag("engine")
    void aDamagedFileIsRefusedWithoutTheMemoryThatItClaims() throws Exception {
        byte[] whole = Files.readAllBytes(FROM_DJL.resolve("residual-0000.params"));
        var threads =
                (com.sun.management.ThreadMXBean)
                        java.lang.management.ManagementFactory.getThreadMXBean();
        Random random = new Random(0);
        int refused = 0;
        for (int trial = 0; trial < 1500; trial++) {
            boolean cut = trial % 5 == 0;
            byte[] damaged =
                    Arrays.copyOf(whole, cut ? random.nextInt(whole.length) : whole.length);
            if (!cut) {
                ByteBuffer.wrap(damaged)
                        .putInt(
                                random.nextInt(whole.length - 4),
                                random.nextBoolean() ? 0x7ffffff0 : random.nextInt());
            }
            try (Rig rig = residual("PyTorch", 4)) {
                long before = threads.getCurrentThreadAllocatedBytes();
                try {
                    rig.model.load(new ByteArrayInputStream(damaged));
                    assertFalse(cut); // The format has no checksum, so a changed value passes.
                } catch (MalformedModelException e) {
                    refused++;
                    assertFalse(rig.model.getBlock().getParameters().valueAt(0).isInitialized());
                }
                assertTrue(threads.getCurrentThreadAllocatedBytes() - before < 4 << 20);
            }
        }
        assertTrue(refused > 500, refused + " were refused");
    }
}
