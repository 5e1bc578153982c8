package dev.trainbridge.djl.array;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.modality.cv.util.NDImageUtils;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.index.NDIndex;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.convolutional.Conv1d;
import ai.djl.nn.convolutional.Conv1dTranspose;
import ai.djl.training.GradientCollector;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.ops.ColorJitter;
import java.awt.Color;
import java.io.IOException;
import java.nio.Buffer;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.function.UnaryOperator;
import java.util.stream.Collectors;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class DjlArrayTest {
    private final NDManager manager = NDManager.newBaseManager("Trainbridge");

    @AfterEach
    void closeManager() {
        manager.close();
    }

    @Test
    void anArrayLivesAsLongAsItsPresentManager() {
        NDArray lent = manager.arange(4f);
        NDArray made;
        NDArray returned;
        NDArray detached;
        try (NDManager scope = manager.newSubManager()) {
            lent.tempAttach(scope);
            made = lent.flip(0);
            returned = scope.ret(made.get(":2"));
            detached = made.get("2:");
            detached.detach();
        }
        assertTrue(made.isReleased());
        assertThrows(IllegalStateException.class, made::toFloatArray);
        assertSame(manager, lent.getManager());
        assertEquals(manager.create(new float[] {0, 1, 2, 3, 3, 2}), lent.concat(returned));
        manager.close();
        assertTrue(lent.isReleased() && returned.isReleased());
        assertArrayEquals(new float[] {0, 1}, detached.flip(0).toFloatArray());
    }

    @Test
    void noCopyFollowsItsSource() {
        NDArray source = manager.arange(3f);
        NDArray target = manager.zeros(new Shape(3));
        source.copyTo(target);
        List<NDArray> copies =
                List.of(
                        target,
                        source.duplicate(),
                        source.get("{}", manager.arange(3)),
                        source.flip(),
                        source.toDevice(Device.cpu(), true),
                        source.toType(DataType.FLOAT32, true));
        source.set(new NDIndex(1), 7);
        source.close();
        manager.full(new Shape(3), 9f); // It would take the same memory, if that were free.
        copies.forEach(copy -> assertEquals(manager.arange(3f), copy));
    }

    @Test
    void viewsKeepTheirValuesWhenTheirSourceIsFilledAnew() {
        for (boolean learns : new boolean[] {false, true}) {
            NDArray buffer = manager.ones(new Shape(2));
            buffer.setRequiresGradient(learns);
            NDArray first = buffer.reshape(1, 2);
            buffer.muli(2);
            buffer.set(new float[] {3, 4});
            NDArray second = buffer.reshape(1, 2);
            manager.create(new float[] {5, 6}).copyTo(buffer);
            buffer.get("1:").set(new float[] {7});
            assertArrayEquals(new float[] {2, 2, 3, 4}, first.concat(second).toFloatArray());
            assertArrayEquals(new float[] {5, 7}, buffer.toFloatArray());
        }
    }

    @Test
    void anEditOfACropOrOfARowThatAnArrayNamesReachesItsSource() {
        NDArray image = manager.zeros(new Shape(2, 2, 1));
        NDImageUtils.crop(image, 1, 0, 1, 1).addi(1);
        image.get(manager.create(new float[] {3, 4}).argMax()).addi(2);
        assertArrayEquals(new float[] {0, 1, 2, 2}, image.toFloatArray());
    }

    @Test
    void aRecordLeavesNothingInItsDataSetsManager() {
        NDArray data = manager.arange(12).reshape(4, 3);
        manager.cap();
        try (NDManager batch = manager.newSubManager()) {
            NDArray rows = data.get(batch, new NDIndex("{}", batch.create(new long[] {3, -4})));
            assertSame(batch, rows.getManager());
            assertArrayEquals(new int[] {9, 10, 11, 0, 1, 2}, rows.toIntArray());
            assertThrows(
                    IllegalArgumentException.class,
                    () -> data.get(batch, new NDIndex("{}, {}", batch.create(0), batch.create(3))));
        }
    }

    @Test
    void everyTypeKeepsItsValuesThroughAFile(@TempDir Path folder) throws IOException {
        NDArray numbers = manager.create(new int[][] {{0, 1}, {1, 0}});
        NDList all = new NDList(manager.create(new String[] {"a", "\u00e9"}));
        Stream.of(DataType.values())
                .filter(
                        type ->
                                !Set.of(
                                                DataType.STRING,
                                                DataType.UNKNOWN,
                                                DataType.UINT64,
                                                DataType.COMPLEX64)
                                        .contains(type))
                .forEach(type -> all.add(numbers.toType(type, true)));
        NDList loaded = manager.load(Files.write(folder.resolve("all.ndlist"), all.encode()));
        assertEquals(all, loaded);
        loaded.subNDList(1)
                .forEach(each -> assertEquals(numbers, each.toType(DataType.INT32, false)));
    }

    @Test
    void narrowTypesRoundAndWrapAsTheirOwnBitsDo() {
        NDArray third = manager.create(1f / 3);
        assertEquals(1365f / 4096, third.toType(DataType.FLOAT16, false).getFloat());
        assertEquals(171f / 512, third.toType(DataType.BFLOAT16, false).getFloat());
        assertArrayEquals(
                new int[] {65535},
                manager.create(-1).toType(DataType.UINT16, false).toUnsignedShortArray());
        assertEquals(5, manager.create((1L << 60) + 5).toType(DataType.INT32, false).getInt());
    }

    @Test
    void halvesTiesAndAxesAreAsOnDjlsPyTorchEngine() {
        NDArray halves = manager.create(new float[] {.5f, 1.5f, 2.5f, -3.5f, 2.6f});
        assertArrayEquals(new float[] {0, 2, 2, -4, 3}, halves.round().toFloatArray());
        NDArray x = manager.create(new float[][] {{1, 1}, {2, 0}});
        assertArrayEquals(new long[] {1, 0, 0, 1}, x.argSort(-1, false).toLongArray());
        assertEquals(manager.create(new float[][] {{1, 1}, {3, 1}}), x.cumSum());
        assertEquals(x, x.squeeze(-1));
        assertEquals(manager.eye(2), manager.create(new float[] {.5f, 1}).oneHot(-1));
    }

    @Test
    void resultsHaveTheTypesOfDjlsPyTorchEngine() {
        NDArray ints = manager.create(new int[] {-1, 1_700_000_001});
        assertArrayEquals(new double[] {-.5, 850_000_000.5}, ints.div(2.0).toDoubleArray());
        assertArrayEquals(new float[] {.5f, 1.5f}, ints.clip(.5, 1.5).toFloatArray());
        assertArrayEquals(new int[] {0, 1_700_000_001}, Activation.relu(ints).toIntArray());
        assertEquals(DataType.FLOAT32, manager.create(.5).mul(manager.arange(2f)).getDataType());
    }

    @Test
    void tiesHaveTheGradientsOfDjlsPyTorchEngine() {
        assertGradient(x -> x.maximum(0), .5f, .5f, 1);
        assertGradient(x -> x.minimum(x.zerosLike()), .5f, .5f, 0);
        assertGradient(x -> x.clip(0, 6), 1, 1, 1);
        assertGradient(Activation::relu6, 0, 0, .5f);
        assertGradient(x -> Activation.elu(x, 2), 2, 2, 1);
        assertGradient(x -> x.min(new int[] {-1}, true), 1, 0, 0);
        assertGradient(x -> x.neg().max(new int[] {0}), -1, 0, 0);
        assertGradient(NDArray::min, .5f, .5f, 0);
    }

    @Test
    void sparseArraysHoldTheirElements() {
        Buffer values = FloatBuffer.wrap(new float[] {5, 6});
        Shape shape = new Shape(3, 2);
        NDList all =
                new NDList(
                        manager.createCSR(
                                values, new long[] {0, 0, 2, 2}, new long[] {0, 1}, shape),
                        manager.createCoo(values, new long[][] {{1, 1}, {0, 1}}, shape),
                        manager.createRowSparse(values, new Shape(1, 2), new long[] {1}, shape));
        for (NDArray sparse : all) {
            assertTrue(sparse.isSparse());
            assertFalse(sparse.toDense().isSparse());
            assertArrayEquals(new float[] {0, 0, 5, 6, 0, 0}, sparse.toDense().toFloatArray());
        }
    }

    @Test
    void drawsHaveTheirDistributionsMeansAndVariances() {
        manager.getEngine().setRandomSeed(1);
        Shape many = new Shape(20_000);
        assertMoments(3, 3, manager.samplePoisson(manager.create(3f), many));
        assertMoments(5000, 5000, manager.samplePoisson(manager.create(5000f), many));
        assertMoments(1, 2, manager.sampleGamma(manager.create(0.5f), manager.create(2f), many));
        assertMoments(2, 9, manager.sampleNormal(manager.create(2f), manager.create(3f), many));
        assertMoments(1, 4 * 0.7737, manager.truncatedNormal(1, 2, many, DataType.FLOAT32));
        assertMoments(
                3,
                2.1,
                manager.randomMultinomial(10, manager.create(new float[] {0.2f, 0.3f, 0.5f}), many)
                        .get(":, 1"));
    }

    @Test
    void aFlipIsMadeAboutHalfOfTheTime() {
        manager.getEngine().setRandomSeed(1);
        NDArray image = manager.arange(4).reshape(2, 2, 1);
        Map<Integer, Long> corners =
                IntStream.range(0, 400)
                        .mapToObj(
                                i ->
                                        NDImageUtils.randomFlipTopBottom(
                                                        NDImageUtils.randomFlipLeftRight(image))
                                                .getInt(0, 0, 0))
                        .collect(Collectors.groupingBy(corner -> corner, Collectors.counting()));
        IntStream.range(0, 4).forEach(corner -> assertEquals(100, corners.get(corner), 30.0));
    }

    @Test
    void coloursChangeAsTheirNamesSay() {
        Random random = new Random(0);
        for (int i = 0; i < 50; i++) {
            int[] rgb = random.ints(3, 0, 256).toArray();
            float turns = 2 * random.nextFloat() - 1;
            float[] hsb = Color.RGBtoHSB(rgb[0], rgb[1], rgb[2], null);
            Color turned = Color.getHSBColor(hsb[0] + turns, hsb[1], hsb[2]);
            dev.trainbridge.ndarray.NDArray pixel =
                    DjlManager.unwrap(manager.create(rgb).toType(DataType.UINT8, false));
            assertArrayEquals(
                    new float[] {turned.getRed(), turned.getGreen(), turned.getBlue()},
                    Values.reals(ColorJitter.hue(pixel, turns)),
                    1);
        }
        dev.trainbridge.ndarray.NDArray image =
                DjlManager.unwrap(
                        manager.create(new int[][] {{200, 0, 0}, {0, 0, 0}})
                                .toType(DataType.UINT8, false));
        assertArrayEquals(
                new int[] {255, 0, 0, 0, 0, 0}, ColorJitter.brightness(image, 2).toUint8Array());
        assertArrayEquals(
                new int[] {60, 60, 60, 0, 0, 0}, ColorJitter.saturation(image, 0).toUint8Array());
        assertArrayEquals(
                new int[] {115, 15, 15, 15, 15, 15},
                ColorJitter.contrast(image, 0.5).toUint8Array());
    }

    @Test
    void aTransposedConvolutionMayChangeTheNumberOfChannels() {
        NDArray weight =
                manager.arange(12f).reshape(6, 2, 1); // Filters, channels in a group, kernel.
        NDArray x = manager.arange(8f).reshape(1, 4, 2);
        Shape one = new Shape(1);
        Shape none = new Shape(0);
        assertEquals(
                Conv1d.conv1d(x, weight, null, one, none, one, 2),
                Conv1dTranspose.conv1dTranspose(x, weight, null, one, none, none, one, 2));
    }

    private void assertGradient(UnaryOperator<NDArray> function, float... expected) {
        NDArray x = manager.create(new float[] {0, 0, 6});
        x.setRequiresGradient(true);
        try (GradientCollector collector = manager.getEngine().newGradientCollector()) {
            collector.backward(function.apply(x).sum());
        }
        assertArrayEquals(expected, x.getGradient().toFloatArray(), 1e-6f);
    }

    private static void assertMoments(double mean, double variance, NDArray drawn) {
        double[] values = drawn.toType(DataType.FLOAT64, false).toDoubleArray();
        assertEquals(
                mean,
                DoubleStream.of(values).average().orElseThrow(),
                4 * Math.sqrt(variance / values.length));
        assertEquals(
                variance,
                DoubleStream.of(values).map(x -> (x - mean) * (x - mean)).average().orElseThrow(),
                0.1 * variance);
    }
}
