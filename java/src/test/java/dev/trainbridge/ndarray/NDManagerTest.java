package dev.trainbridge.ndarray;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import dev.trainbridge.Device;
import dev.trainbridge.Rig;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.DeviceException;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.initializer.XavierInitializer;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

class NDManagerTest {
    private final NDManager manager = NDManager.newBaseManager();

    @AfterEach
    void closeManager() {
        manager.close();
    }

    @Test
    void closingAManagerClosesWhatItOwnsAndNothingElse() {
        NDManager child = manager.newSubManager();
        NDArray owned = child.newSubManager().create(1f);
        NDArray moved = child.create(2f);
        NDArray detached = child.create(3f);
        moved.attach(manager);
        detached.detach();
        child.close();
        Rig.assertRefused(IllegalStateException.class, "is closed", owned::getFloat);
        Rig.assertRefused(IllegalStateException.class, "is closed", () -> child.create(1f));
        assertEquals(5, moved.getFloat() + detached.getFloat());
    }

    @Test
    void aByteBufferIsReadFromItsPositionInItsOwnOrder() {
        ByteBuffer bigEndian =
                ByteBuffer.allocate(12).putFloat(1).putFloat(2).putFloat(3).position(4);
        assertArrayEquals(
                new float[] {2, 3},
                manager.create(bigEndian, new Shape(2), DataType.FLOAT32).toFloatArray());
        assertEquals(4, bigEndian.position());
    }

    @Test
    void valuesThatDoNotFitAreNamed() {
        Rig.assertRefused(
                DataException.class,
                "3 values do not fit the shape (2, 2)",
                () -> manager.create(new int[3], new Shape(2, 2)));
        Rig.assertRefused(
                DataException.class,
                "(2) and float32 (1)",
                () -> manager.create(new float[][] {{1, 2}, {3}}));
        Rig.assertRefused(
                IllegalStateException.class, "toType", () -> manager.create(1).toFloatArray());
        Rig.assertRefused(DeviceException.class, "tpu(0)", () -> Device.of("tpu", 0));
    }

    @Test
    void onlyOneSizeOfMinusOneIsWorkedOut() {
        NDArray x = manager.arange(6f);
        assertEquals(new Shape(2, 3), x.reshape(-1, 3).getShape());
        assertThrows(RuntimeException.class, () -> x.reshape(-2, 3));
        assertThrows(RuntimeException.class, () -> x.reshape(-1, -1));
    }

    @Test
    void defaultWeightsHaveDjlsSpread() {
        Engine.getInstance().setRandomSeed(1);
        Shape shape = new Shape(300, 200);
        assertEquals(
                2.0 / 200,
                meanSquare(
                        Parameter.Type.WEIGHT
                                .getInitializer()
                                .initialize(manager, shape, DataType.FLOAT32)),
                2e-4);
        assertEquals(
                12.0 / 500 / 3,
                meanSquare(new XavierInitializer().initialize(manager, shape, DataType.FLOAT32)),
                2e-4);
    }

    private static double meanSquare(NDArray array) {
        return Stream.of(array.toArray())
                .mapToDouble(Number::doubleValue)
                .map(x -> x * x)
                .average()
                .orElseThrow();
    }

    @Test
    void whatJavaCannotHoldIsRefusedBeforeAnyWork() {
        for (Shape shape :
                List.of(
                        new Shape(1L << 31, 1L << 31),
                        new Shape(1L << 32, 1L << 32),
                        new Shape(1 << 29))) {
            Rig.assertRefused(IllegalArgumentException.class, "2 GiB", () -> manager.zeros(shape));
        }
        // Computing it would take a terabyte.
        NDArray column = manager.zeros(new Shape(1 << 19, 1));
        Rig.assertRefused(
                IllegalArgumentException.class,
                "(524288, 524288) is over",
                () -> column.add(column.reshape(1, -1)));
    }
}
