package dev.trainbridge.training;

import static dev.trainbridge.training.listener.EvaluatorTrainingListener.TRAIN_EPOCH;
import static dev.trainbridge.training.listener.EvaluatorTrainingListener.VALIDATE_EPOCH;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.Rig;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.Random;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.BinaryOperator;
import java.util.function.Consumer;
import java.util.function.DoubleBinaryOperator;
import java.util.function.IntSupplier;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

/** Several batches give the update and the figures of one that has all their rows. */
class CombinedBatchesTest {
    private static final int[] ROWS = {0};
    // Two parts have no items, and one has as many rows as there are columns.
    private static final List<String> PARTS = List.of(":2", "2:5", "5:6", "6:8", "8:");
    private static final float[] MASK = {0, 0, 1, 0, 1, 1, 0, 0, 1, 1, 1, 0};
    private static final AtomicInteger LOADED = new AtomicInteger();

    private Block block;

    private static Loss lossOf(BinaryOperator<NDArray> ofErrorsAndMask) {
        return new Loss("own") {
            @Override
            public NDArray evaluate(NDList labels, NDList predictions) {
                return ofErrorsAndMask.apply(predictions.head().sub(labels.head()), labels.get(1));
            }
        };
    }

    private static NDArray masked(NDArray errors, NDArray mask) {
        return errors.square().mul(mask).sum();
    }

    private static NDArray chosen(NDArray errors, NDArray mask) {
        return errors.square().get(mask.flatten().gt(0));
    }

    private NDArray penalty() {
        return block.getParameters().valueAt(0).getArray().square().sum().mul(0.1);
    }

    @Test
    void aMeanCountsByItsItemsHoweverItIsWritten() {
        List<BinaryOperator<NDArray>> forms =
                List.of(
                        (e, m) -> masked(e, m).div(m.sum().add(1e-8)),
                        (e, m) -> masked(e, m).div(m.sum().maximum(1)).add(penalty()),
                        (e, m) -> e.square().sum().div(m.sum().clip(4, Float.MAX_VALUE)),
                        (e, m) -> e.square().sum().div(m.sum().maximum(10)),
                        (e, m) -> chosen(e, m).mean(),
                        (e, m) -> masked(e, m).div(m.sum().getFloat()).mul(0.5),
                        (e, m) -> masked(e, m).div(Math.max(m.sum().getFloat(), 1)),
                        (e, m) -> masked(e, m).div(Math.max(m.sum().getFloat(), 2)),
                        (e, m) -> masked(e, m).mul(0.3 / Math.max(m.sum().getFloat(), 10)),
                        (e, m) -> masked(e, m).div(m.sum()).add(e.mul(m).sum().div(m.sum())),
                        (e, m) -> e.square().mul(m).mean().div(m.mean()),
                        (e, m) ->
                                m.sum().getFloat() == 0
                                        ? e.mean().mul(0)
                                        : masked(e, m).div(m.sum()),
                        (e, m) ->
                                m.sum().getFloat() == 0
                                        ? e.mean().mul(0)
                                        : masked(e, m).div(m.sum().maximum(10)),
                        (e, m) ->
                                NDArrays.where(
                                        m.sum().gt(0),
                                        masked(e, m).div(m.sum().maximum(1)),
                                        e.getManager().create(0f)));
        forms.forEach(form -> assertCombines("PyTorch", form, "form " + forms.indexOf(form)));
        assertCombines("MXNet", forms.get(1), "a floor on MXNet");
        assertCombines("MXNet", forms.get(4), "a selection on MXNet");
    }

    @Test
    void aSumAddsUpHoweverItIsWritten() {
        Random random = new Random(1);
        List<BinaryOperator<NDArray>> forms =
                List.of(
                        (e, m) -> e.square().mean().mul(e.size(0)),
                        (e, m) -> e.flatten().dot(e.flatten()),
                        (e, m) -> chosen(e, m).sum(),
                        (e, m) -> e.norm().square(),
                        (e, m) -> e.square().sum(ROWS).mean(),
                        (e, m) -> e.square().sum().add(e.abs().sum().mul(0.1)),
                        (e, m) -> e.square().sum().mul(0.5),
                        (e, m) -> e.square().sum().div(2),
                        (e, m) -> m.sum().getFloat() < 0 ? null : e.square().sum().div(7),
                        (e, m) -> {
                            double share = random.nextDouble();
                            return masked(e, m).mul(share).add(masked(e, m).mul(1 - share));
                        },
                        (e, m) ->
                                IntStream.range(0, (int) e.size(0))
                                        .mapToObj(row -> e.get(row).square().mean().mul(0.5))
                                        .reduce(NDArray::add)
                                        .orElseThrow());
        forms.forEach(form -> assertCombines("PyTorch", form, "form " + forms.indexOf(form)));
    }

    @Test
    void aLossThatIsTriedOnMoreRowsKeepsItsState() {
        List<Float> seen = new ArrayList<>();
        Map<Integer, Long> sizes = new TreeMap<>();
        int[] calls = {0};
        Loss annealed =
                lossOf(
                        (e, m) -> {
                            seen.add(++calls[0] * 0.01f);
                            sizes.put(sizes.size(), e.size(0));
                            return e.square().sum().mul(calls[0] * 0.01f);
                        });
        try (Rig rig = rig("PyTorch", annealed, lossOf((e, m) -> e.mean()))) {
            for (int step = 0; step < 2; step++) {
                train(rig, ":4");
                rig.trainer.step();
            }
            assertEquals(List.of(0.01f, 0.02f), seen);
            assertEquals(Map.of(0, 4L, 1, 4L), sizes);
        }
    }

    @Test
    void aTrialLeavesWhatThreadsShareAlone() {
        Queue<Integer> queue = new ConcurrentLinkedQueue<>();
        int[] calls = {0};
        Loss loss =
                lossOf(
                        (e, m) -> {
                            queue.add(LOADED.incrementAndGet() + calls[0]++);
                            return e.square().sum().div((int) e.size(0));
                        });
        weightsAfter(loss, List.of(":4"));
        assertEquals(1, LOADED.get()); // One batch needs no trial.
        weightsAfter(loss, List.of(":4", "4:8"));
        assertEquals(3, calls[0]);
        assertTrue(LOADED.get() > 3);
        assertEquals(LOADED.get(), queue.size());
    }

    @Test
    void aScheduleIsNotTakenForTheRows() {
        List<String> parts = List.of(":4", "4:8", "8:");
        int[] step = {0};
        Warmup warmup = new Warmup();
        float[] expected = weightsAfter(scaledBy(() -> ++step[0]), parts);
        assertArrayEquals(expected, weightsAfter(scaledBy(warmup::next), parts), 1e-5f);
        assertEquals(3, warmup.step);

        Random drawn = new Random(1);
        weightsAfter(scaledBy(() -> 1 + drawn.nextInt(4)), parts);
        assertEquals(new Random(1).ints(4).toArray()[3], drawn.nextInt());

        // This one is not put back, and doubles just when the rows do.
        Queue<Integer> factors = new ConcurrentLinkedQueue<>(List.of(1, 1, 2, 1, 1, 1, 1));
        assertArrayEquals(
                weightsAfter(scaledBy(() -> 1), parts),
                weightsAfter(scaledBy(factors::remove), parts),
                1e-5f);
    }

    @Test
    void aScheduleThatATrialHasMovedOnIsRefused() {
        Queue<Integer> warmup = new ConcurrentLinkedQueue<>();
        Loss loss = scaledBy(() -> warmup.add(0) ? warmup.size() : 0);
        Rig.assertRefused(
                EngineException.class,
                "Keep it in a field",
                () -> weightsAfter(loss, List.of(":4", "4:8")));
    }

    @Test
    void batchesOfOtherTermsCountInAFigureByTheirRows() {
        List<String> parts = List.of(":2", "2:6", "6:8", "8:");
        BinaryOperator<NDArray> sumAndMean =
                (e, m) -> {
                    NDArray sum = e.square().sum();
                    return m.sum().getFloat() == 0 ? sum : sum.add(chosen(e, m).mean());
                };
        BinaryOperator<NDArray> oneMeanOrTwo =
                (e, m) -> e.size(0) == 4 ? chosen(e, m).mean() : e.abs().mean().sqrt();
        for (BinaryOperator<NDArray> form : List.of(sumAndMean, oneMeanOrTwo)) {
            assertFigures(form, parts, (value, rows) -> value * rows / 12);
        }
        // The first batches' divisor looks like their rows.
        assertFigures(
                (e, m) -> e.square().sum().div(5),
                List.of(":5", "5:10", "10:"),
                (value, rows) -> value);
        Rig.assertRefused(
                EngineException.class,
                "a sum on some and a mean on others",
                () -> assertFigures((e, m) -> e.size(0) == 4 ? e.sum() : e.mean(), parts, null));
    }

    @Test
    void aConstantThatEqualsTheRowsStillAddsUp() {
        assertThirdsAddUp((e, m) -> e.square().sum().div(4));
    }

    @Test
    void aMeanTimesAPartOfItsRowsAddsUp() {
        assertThirdsAddUp((e, m) -> e.square().mean().mul(0.1 * e.size(0)));
    }

    private void assertThirdsAddUp(BinaryOperator<NDArray> form) {
        assertArrayEquals(
                weightsAfter(lossOf(form), List.of(":")),
                weightsAfter(lossOf(form), List.of(":4", "4:8", "8:")),
                1e-4f);
    }

    @Test
    void aPlainMeanAmongMaskedOnesCountsByItsElements() {
        for (String columns : List.of(":, :1", ":, :")) {
            BinaryOperator<NDArray> form =
                    (e, m) -> {
                        NDArray all = e.get(columns).square();
                        NDArray kept = m.broadcast(all.getShape());
                        return m.min().getFloat() == 0
                                ? all.mul(kept).sum().div(kept.sum().maximum(1))
                                : all.mean();
                    };
            assertCombines("PyTorch", form, columns, List.of(":2", "4:6", "2:4", "6:"));
            assertCombines("PyTorch", form, columns, List.of("8:11", ":4", "4:6", "6:8", "11:"));
        }
    }

    @Test
    void aTrialLeavesALossesOwnArraysAlone() {
        NDArray[] count = new NDArray[1];
        Loss counting = lossOf((e, m) -> count[0].addi(1) == null ? e : e.square().sum().div(4));
        try (Rig rig = rig("PyTorch", counting, lossOf((e, m) -> e.mean()))) {
            count[0] = rig.manager.zeros(new Shape(), DataType.FLOAT32);
            train(rig, ":4");
            train(rig, "4:8");
            assertEquals(2, count[0].getFloat());
        }
    }

    @Test
    void aStepWhoseBatchesAreWeighedInTwoWaysIsRefused() {
        Loss either = lossOf((e, m) -> e.size(0) == 4 ? e.mean() : masked(e, m).div(m.sum()));
        try (Rig rig = rig("PyTorch", either, lossOf((e, m) -> e.mean()))) {
            train(rig, ":6");
            Rig.assertRefused(EngineException.class, "the same terms", () -> train(rig, "8:"));
        }
    }

    private void assertCombines(String engine, BinaryOperator<NDArray> form, String name) {
        assertCombines(engine, form, name, PARTS);
    }

    private void assertCombines(
            String engine, BinaryOperator<NDArray> form, String name, List<String> several) {
        List<float[]> weights = new ArrayList<>();
        for (List<String> parts : List.of(List.of(":"), several)) {
            Loss loss = lossOf(form);
            Loss watched = lossOf(form);
            try (Rig rig = rig(engine, loss, watched)) {
                NDList all = new NDList(Rig.normal(rig.manager, 12, 3), mask(rig));
                NDList outputs = rig.trainer.evaluate(new NDList(rig.rows(12)));
                float whole = loss.evaluate(all, outputs).getFloat();
                watched.addAccumulator("by hand");
                for (String part : parts) {
                    NDList labels = new NDList(all.get(0).get(part), all.get(1).get(part));
                    watched.updateAccumulator(
                            "by hand", labels, new NDList(outputs.head().get(part)));
                    withBatch(rig, part, batch -> EasyTrain.validateBatch(rig.trainer, batch));
                }
                parts.forEach(part -> train(rig, part));
                rig.trainer.step();
                for (String key : List.of(TRAIN_EPOCH, VALIDATE_EPOCH)) {
                    assertEquals(whole, loss.getAccumulator(key), 1e-4, name + ", " + key);
                    assertEquals(whole, watched.getAccumulator(key), 1e-4, name + ", " + key);
                }
                assertEquals(whole, watched.getAccumulator("by hand"), 1e-4, name);
                weights.add(rig.weights());
            }
        }
        assertArrayEquals(weights.get(0), weights.get(1), 1e-4f, name);
    }

    /** Steps after each batch. The function gives a batch's part in the figure. */
    private void assertFigures(
            BinaryOperator<NDArray> form, List<String> parts, DoubleBinaryOperator share) {
        Loss loss = lossOf(form);
        Loss watched = lossOf(form);
        try (Rig rig = rig("PyTorch", loss, watched)) {
            double expected = 0;
            for (String part : parts) {
                NDArray outputs = rig.trainer.evaluate(new NDList(rig.rows(12).get(part))).head();
                NDArray errors = outputs.sub(Rig.normal(rig.manager, 12, 3).get(part));
                float value = form.apply(errors, mask(rig).get(part)).getFloat();
                expected += share == null ? 0 : share.applyAsDouble(value, errors.size(0));
                withBatch(rig, part, batch -> EasyTrain.validateBatch(rig.trainer, batch));
                train(rig, part);
                rig.trainer.step();
            }
            for (String key : List.of(TRAIN_EPOCH, VALIDATE_EPOCH)) {
                assertEquals(expected, loss.getAccumulator(key), 1e-5 * expected, key);
                assertEquals(expected, watched.getAccumulator(key), 1e-5 * expected, key);
            }
        }
    }

    private static Loss scaledBy(IntSupplier factor) {
        return lossOf((e, m) -> e.square().sum().div((int) e.size(0)).mul(factor.getAsInt()));
    }

    private float[] weightsAfter(Loss loss, List<String> parts) {
        try (Rig rig = rig("PyTorch", loss, lossOf((e, m) -> e.mean()))) {
            parts.forEach(part -> train(rig, part));
            rig.trainer.step();
            return rig.weights();
        }
    }

    private Rig rig(String engine, Loss loss, Loss evaluator) {
        block = Linear.builder().setUnits(3).build();
        return new Rig(
                engine,
                block,
                Rig.config(loss, 2)
                        .addEvaluator(evaluator)
                        .addTrainingListeners(TrainingListener.Defaults.basic()));
    }

    private static NDArray mask(Rig rig) {
        return rig.manager.create(MASK, new Shape(12, 1));
    }

    private static void train(Rig rig, String part) {
        withBatch(rig, part, batch -> EasyTrain.trainBatch(rig.trainer, batch));
    }

    private static void withBatch(Rig rig, String part, Consumer<Batch> use) {
        NDArray y = Rig.normal(rig.manager, 12, 3).get(part);
        try (Batch batch = rig.batch(rig.rows(12).get(part), y, mask(rig).get(part))) {
            use.accept(batch);
        }
    }
}
