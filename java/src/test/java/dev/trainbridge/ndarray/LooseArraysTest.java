package dev.trainbridge.ndarray;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.ndarray.types.Shape;
import java.util.concurrent.CompletableFuture;

/** Operations outside a trainer run later and together, and nobody can tell. */
class LooseArraysTest {
    @OnBothEngines
    void anOperationSeesItsOperandsAsTheyWere(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray variable = manager.create(new float[] {1, 2});
            variable.setRequiresGradient(true);
            NDArray plain = manager.create(new float[] {10, 20});
            NDArray inner = variable.add(plain);
            NDArray outer = inner.mul(2);

            variable.muli(100);
            plain.close();
            manager.full(new Shape(2), 9f); // It would take the same memory, if that were free.

            assertArrayEquals(new float[] {22, 44}, outer.toFloatArray());
            assertArrayEquals(new float[] {111, 222}, inner.add(variable).toFloatArray());
            assertArrayEquals(new float[] {11, 22}, inner.toFloatArray());
        }
    }

    @OnBothEngines
    void aMistakeIsThrownAtItsOwnLineAndSpoilsNothingElse(String engine) {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray waiting = manager.arange(3f).add(1);
            NDArray index = manager.create(new long[] {1}).add(2);

            assertRefused(DataException.class, "out of range", () -> waiting.gather(index, 0));
            assertRefused(
                    DataException.class,
                    "cannot combine",
                    () -> waiting.add(manager.ones(new Shape(2))));
            if (engine.equals("PyTorch")) {
                assertRefused(EngineException.class, "ZeroDivision", () -> index.mod(0));
            }
            assertEquals(6, waiting.sum().getFloat());
        }
    }

    @OnBothEngines
    void aLongChainThatNobodyReadsIsRightOnAnyThread(String engine) throws Exception {
        try (NDManager manager = NDManager.newBaseManager(engine)) {
            NDArray count = manager.zeros(new Shape(2));
            for (int i = 0; i < 1200; i++) {
                count.addi(1);
            }
            NDArray doubled = CompletableFuture.supplyAsync(() -> count.mul(2)).get();
            assertArrayEquals(new float[] {3600, 3600}, doubled.add(count).toFloatArray());
        }
    }
}
