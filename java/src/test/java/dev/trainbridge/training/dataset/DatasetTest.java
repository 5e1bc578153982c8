package dev.trainbridge.training.dataset;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.Rig;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.translate.Transform;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

class DatasetTest {
    private final NDManager manager = NDManager.newBaseManager();

    @AfterEach
    void closeManager() {
        manager.close();
    }

    private ArrayDataset.Builder numbers(int count) {
        return new ArrayDataset.Builder()
                .setData(manager.create(IntStream.range(0, count).toArray()))
                .optLabels(manager.create(IntStream.range(0, count).map(n -> -n).toArray()));
    }

    private List<Integer> pass(Dataset dataset) throws Exception {
        List<Integer> seen = new ArrayList<>();
        for (Batch batch : dataset.getData(manager)) {
            try (batch) {
                int[] rows = batch.getData().head().toIntArray();
                assertArrayEquals(
                        IntStream.of(rows).map(n -> -n).toArray(),
                        batch.getLabels().head().toIntArray());
                IntStream.of(rows).forEach(seen::add);
            }
        }
        return seen;
    }

    @Test
    void aShuffledPassHasEveryRowOnceAndAnyOrderCanCome() throws Exception {
        Engine.getInstance().setRandomSeed(0);
        Dataset dataset = numbers(3).setSampling(2, true).build();
        Set<List<Integer>> orders = new HashSet<>();
        for (int i = 0; i < 100; i++) {
            orders.add(pass(dataset));
        }
        assertEquals(6, orders.size());
        orders.forEach(order -> assertEquals(List.of(0, 1, 2), order.stream().sorted().toList()));
    }

    @Test
    void theLastBatchCanBeDroppedAndTheRowsLimited() throws Exception {
        assertEquals(
                List.of(0, 1, 2, 3),
                pass(numbers(9).setSampling(2, false, true).optLimit(5).build()));
    }

    @Test
    void aRandomSplitDealsEveryRowOnce() throws Exception {
        RandomAccessDataset[] parts = numbers(11).setSampling(4, false).build().randomSplit(7, 3);
        assertEquals(List.of(7L, 4L), List.of(parts[0].size(), parts[1].size()));
        assertEquals(
                IntStream.range(0, 11).boxed().toList(),
                Stream.concat(pass(parts[0]).stream(), pass(parts[1]).stream()).sorted().toList());
    }

    @Test
    void theNextBatchIsPreparedWhileThisOneIsInUse() throws Exception {
        CountDownLatch fetched = new CountDownLatch(4);
        Transform counting =
                array -> {
                    fetched.countDown();
                    return array;
                };
        Dataset dataset = numbers(6).addTransform(counting).setSampling(2, false).build();
        dataset.getData(manager).iterator().next();
        assertTrue(fetched.await(30, TimeUnit.SECONDS));
        assertEquals(List.of(0, 1, 2, 3, 4, 5), pass(dataset));
    }

    @Test
    void rowsThatDisagreeAreNamed() {
        Rig.assertRefused(
                DataException.class,
                "[(3), (2)]",
                () ->
                        numbers(3)
                                .optLabels(manager.create(new int[2]))
                                .setSampling(1, false)
                                .build());
        Rig.assertRefused(
                DataException.class, "empty", () -> numbers(0).setSampling(1, false).build());
        Rig.assertRefused(IllegalArgumentException.class, "setSampling", () -> numbers(1).build());
    }
}
