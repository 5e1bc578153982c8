package dev.trainbridge.ndarray;

import static java.lang.Float.NEGATIVE_INFINITY;
import static java.lang.Float.NaN;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.internal.ops.Functions;
import dev.trainbridge.ndarray.index.NDIndex;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.training.GradientCollector;

/** Operations that Java makes of others are right for large integers, infinities and NaN. */
class ExtremeValuesTest {
    private static final long LARGE = 1L << 60;

    @OnBothEngines
    void integersThatAreOneFloatStayApart(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray longs = manager.create(new long[][] {{LARGE, LARGE + 1, LARGE + 1}, {1, 0, 0}});
            assertArrayEquals(new long[] {1, 0}, longs.argMax(-1).toLongArray());
            assertArrayEquals(new long[] {0, 1}, longs.argMin(1).toLongArray());

            NDArray ints = manager.create(new int[] {1_700_000_001, 1_700_000_000, 1_700_000_002});
            assertEquals(2, ints.argMax().getLong());
            assertEquals(1, ints.argMin().getLong());
            assertEquals(1_700_000_001, ints.div(manager.create(new double[] {1})).getDouble(0));

            longs.set(new NDIndex(0, 0), LARGE + 3);
            assertEquals(LARGE + 3, longs.getLong(0, 0));
        }
    }

    @OnBothEngines
    void largeIntegersKeepTheirDigits(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            long[] values = {LARGE + 3, LARGE + 1, -LARGE - 1};
            NDArray longs = manager.create(values);
            assertArrayEquals(values, longs.floor().ceil().round().toLongArray());
            assertEquals(2, longs.sub(LARGE + 1).getLong(0));
            assertArrayEquals(new long[] {2, 1, 0}, longs.argSort().toLongArray());
            assertEquals(LARGE + 1, longs.abs().getLong(2));
            assertArrayEquals(new long[] {9, 7, 3}, longs.mod(10).toLongArray());
            assertArrayEquals(new long[] {-1, -3, -7}, longs.mod(-10).toLongArray());

            NDArray odd = manager.create(4097);
            assertEquals(4097 * 4097, odd.square().getInt());
            assertEquals(4097 * 4097, odd.pow(2).getInt());
            assertTrue(manager.create(1_700_000_001).gt(1.7e9).getBoolean());
        }
    }

    @OnBothEngines
    void aNumberOutsideTheRangeOfBytesDoesNotWrapRound(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            int[] values = {1, 200, 255};
            NDArray bytes = manager.create(values).toType(DataType.UINT8, false);
            assertArrayEquals(values, bytes.clip(-1, 300).toUint8Array());
            assertTrue(bytes.gt(-1).all().getBoolean());
            assertFalse(NDArrays.eq(-1, bytes).any().getBoolean());
            assertEquals(300, bytes.maximum(300).getInt(0));
            assertEquals(255, bytes.mod(256).getInt(2));
            assertEquals(1.5f, NDArrays.div(300, bytes).getFloat(1));
            assertEquals(200 * 255, bytes.prod().getInt());
        }
    }

    @OnBothEngines
    void noGradientPassesThroughIntegers(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray x = manager.create(new float[] {2.5f, -4});
            x.setRequiresGradient(true);
            try (GradientCollector collector = manager.getEngine().newGradientCollector()) {
                collector.backward(x.mul(x.toType(DataType.INT32, false)).sum());
            }
            assertArrayEquals(new float[] {2, -4}, x.getGradient().toFloatArray());
        }
    }

    @OnBothEngines
    void roundingGivesTheNearestWholeNumber(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray floats = manager.create(new float[] {0.49999997f, 0.5f, -2.5f, 8388609});
            assertArrayEquals(new float[] {0, 1, -3, 8388609}, floats.round().toFloatArray());
            NDArray doubles = manager.create(new double[] {Math.nextDown(0.5), 0.5, 0x1p52 + 1});
            assertArrayEquals(new double[] {0, 1, 0x1p52 + 1}, doubles.round().toDoubleArray());
        }
    }

    @OnBothEngines
    void aNanInEitherArrayIsTheirMaximumAndMinimum(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray x = manager.create(new float[] {0, NaN, 1, 4});
            NDArray y = manager.create(new float[] {NaN, 0, 2, 3});
            assertArrayEquals(new float[] {NaN, NaN, 2, 4}, x.maximum(y).toFloatArray());
            assertArrayEquals(new float[] {NaN, NaN, 1, 3}, x.minimum(y).toFloatArray());
            assertArrayEquals(new float[] {2, NaN, 2, 4}, NDArrays.maximum(2, x).toFloatArray());
            assertEquals(NaN, Functions.median(x, new int[] {0}).getFloat());
        }
    }

    @OnBothEngines
    void aOneHotMaskHasItsTwoValuesHoweverFarApartTheyAre(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            for (float off : new float[] {-1e9f, NEGATIVE_INFINITY}) {
                NDArray mask = manager.create(new int[] {1}).oneHot(2, 1, off, DataType.FLOAT32);
                assertArrayEquals(new float[] {off, 1}, mask.toFloatArray());
            }
        }
    }

    @OnBothEngines
    void nothingFiniteIsCloseToInfinityAndZerosOfEitherSignAreEqual(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray infinite = manager.create(NEGATIVE_INFINITY);
            assertFalse(manager.create(1f).allClose(infinite));
            assertTrue(infinite.allClose(infinite));
            assertTrue(manager.create(-0f).contentEquals(manager.create(0f)));
            assertTrue(manager.create(0d).contentEquals(manager.create(-0d)));
        }
    }
}
