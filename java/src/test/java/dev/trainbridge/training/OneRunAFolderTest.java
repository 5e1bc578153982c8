package dev.trainbridge.training;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;

import dev.trainbridge.Rig;
import dev.trainbridge.engine.CheckpointException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import dev.trainbridge.training.dataset.Record;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.util.Progress;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.function.Function;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** A folder belongs to one run. Another is refused, and if it is let in, no model is lost. */
class OneRunAFolderTest {
    private static final Loss LOSS = Loss.softmaxCrossEntropyLoss();
    private static final Function<Rig, Dataset> USUAL = rig -> arrays(rig, 12, 0).build();
    private static final Fit FIRST = new Fit(USUAL, USUAL, LOSS);

    @TempDir Path folder;

    private record Fit(Function<Rig, Dataset> train, Function<Rig, Dataset> validation, Loss loss) {
        int run(Path folder, int epochs, boolean strict) throws Exception {
            try (Rig rig = rigWith(Rig.config(loss, 1).optStrictResume(strict))) {
                EasyTrain.fit(
                        rig.trainer, epochs, train.apply(rig), validation.apply(rig), folder, 0);
                return rig.trainer.session().steps();
            }
        }
    }

    private record Case(String words, Fit first, Fit second) {}

    /** Batches of 4 from a place in 24 rows, with no random access. */
    private record Batches(Rig rig, int from) implements Dataset {
        @Override
        public Iterable<Batch> getData(NDManager manager) {
            return () -> IntStream.range(from, 6).mapToObj(this::batch).iterator();
        }

        private Batch batch(int number) {
            String rows = 4 * number + ":" + (4 * number + 4);
            return rig.batch(rig.rows(24).get(rows), rig.classes(24).get(rows));
        }

        @Override
        public void prepare(Progress progress) {}
    }

    private static Rig rigWith(DefaultTrainingConfig config) {
        return new Rig("PyTorch", Rig.network(), config);
    }

    private static ArrayDataset.Builder arrays(Rig rig, int rows, int shift) {
        return new ArrayDataset.Builder()
                .setData(rig.rows(24).get(":" + rows))
                .optLabels(rig.classes(24).get(":" + rows).add(shift).mod(3))
                .setSampling(4, true);
    }

    private static Fit on(Function<Rig, Dataset> train) {
        return new Fit(train, USUAL, LOSS);
    }

    /** Three batches of rows that are made as they are read, of which one may be unlike. */
    private static Dataset lazy(int rows, int unlike) {
        return new RandomAccessDataset(new ArrayDataset.Builder().setSampling(rows / 3 + 1, true)) {
            @Override
            public Record get(NDManager manager, long index) {
                float[] row = {index % 7, index % 5, index % 3, index == unlike ? 1 : 0};
                return new Record(
                        new NDList(manager.create(row)), new NDList(manager.create(index % 3)));
            }

            @Override
            protected long availableSize() {
                return rows;
            }

            @Override
            public void prepare(Progress progress) {}
        };
    }

    private void fitWith(Function<NDArray, NDArray> activation, int epochs, boolean strict)
            throws Exception {
        SequentialBlock block = Rig.network().addSingleton(activation);
        try (Rig rig = new Rig("PyTorch", block, Rig.config(LOSS, 1).optStrictResume(strict))) {
            EasyTrain.fit(rig.trainer, epochs, USUAL.apply(rig), null, folder, 0);
        }
    }

    static Stream<Case> others() {
        Function<Rig, Dataset> relabelled = rig -> arrays(rig, 12, 1).build();
        Function<Rig, Dataset> stream = rig -> new Batches(rig, 3);
        Function<Rig, Dataset> otherStream = rig -> new Batches(rig, 2);
        Loss weighted = Loss.softmaxCrossEntropyLoss("loss", 2, -1, true, true);
        return Stream.of(
                new Case("trained on other data", FIRST, on(relabelled)),
                new Case("12 rows, not 8", FIRST, on(rig -> arrays(rig, 8, 0).build())),
                new Case(
                        "or on a split",
                        FIRST,
                        on(rig -> arrays(rig, 12, 0).addTransform(x -> x.neg()).build())),
                new Case(
                        "trained on other data",
                        on(rig -> lazy(100, -1)),
                        on(rig -> lazy(100, 98))),
                new Case("began with another batch", on(stream), on(otherStream)),
                new Case("validated on other data", FIRST, new Fit(USUAL, relabelled, LOSS)),
                new Case(
                        "validated on other data",
                        new Fit(USUAL, stream, LOSS),
                        new Fit(USUAL, otherStream, LOSS)),
                new Case("it had validation data", FIRST, new Fit(USUAL, rig -> null, LOSS)),
                new Case("weight=1.0, not 2.0", FIRST, new Fit(USUAL, USUAL, weighted)));
    }

    private byte[] bytesOf(String file) throws IOException {
        return Files.readAllBytes(folder.resolve(file + ".safetensors"));
    }

    @ParameterizedTest
    @MethodSource("others")
    void anotherRunIsRefusedByNameAndIfLetInDeletesNoModel(Case other) throws Exception {
        other.first.run(folder, 1, true);
        other.first.run(folder, 2, true);
        byte[] best = bytesOf("best");
        byte[] latest = bytesOf("batch-000000006");
        assertRefused(
                CheckpointException.class, other.words, () -> other.second.run(folder, 6, true));
        // A stream cannot be proved the same, so the first run has kept its models once already.
        String kept = Files.exists(folder.resolve("earlier-1")) ? "earlier-2/" : "earlier-1/";
        int steps = other.second.run(folder, 6, false);
        assertArrayEquals(best, bytesOf(kept + "best"));
        assertArrayEquals(latest, bytesOf(kept + "batch-000000006"));
        assertNotEquals(steps, other.second.run(folder, 7, true));
    }

    @Test
    void theBestIsNeverChosenAcrossUnlikeScores() throws Exception {
        FIRST.run(folder, 1, true);
        Loss larger = Loss.softmaxCrossEntropyLoss("loss", 9, -1, true, true);
        new Fit(USUAL, USUAL, larger).run(folder, 2, false);
        assertArrayEquals(bytesOf("batch-000000006"), bytesOf("best"));
    }

    @Test
    void dataThatHasOnlyGrownGoesOnAndItsProgramCanStartAgain() throws Exception {
        Fit grown = on(rig -> arrays(rig, 20, 0).build());
        FIRST.run(folder, 1, true);
        assertEquals(3 + 5, grown.run(folder, 2, true));

        assertEquals(3 + 5, FIRST.run(folder, 1, true));
        assertEquals(3 + 5 + 5, grown.run(folder, 3, true));
        assertRefused(CheckpointException.class, "20 rows", () -> FIRST.run(folder, 4, true));
    }

    @Test
    void otherLayersOnTheSameWeightsAreRefusedAndOtherNumbersDeleteNoModel() throws Exception {
        fitWith(x -> x.mul(2), 1, true);
        fitWith(x -> x.mul(2), 2, true);
        assertFalse(Files.exists(folder.resolve("earlier-1")));
        byte[] latest = bytesOf("batch-000000006");

        assertRefused(
                CheckpointException.class, "other layers", () -> fitWith(NDArray::tanh, 6, true));
        fitWith(x -> x.mul(3), 6, true);
        assertArrayEquals(latest, bytesOf("earlier-1/batch-000000006"));

        latest = bytesOf("batch-000000018");
        fitWith(NDArray::tanh, 10, false);
        assertArrayEquals(latest, bytesOf("earlier-2/batch-000000018"));
        fitWith(NDArray::tanh, 11, true);
    }

    @Test
    void dataThatIsTooLargeToCompareDeletesNoModel() throws Exception {
        on(rig -> lazy(4100, -1)).run(folder, 1, true);
        byte[] latest = bytesOf("batch-000000003");

        on(rig -> lazy(4100, 1)).run(folder, 4, true);

        assertArrayEquals(latest, bytesOf("earlier-1/batch-000000003"));
    }

    @Test
    void aStreamThatHasMovedOnIsRefusedOrReadFromWhereItIs() throws Exception {
        try (Rig unbroken = rigWith(Rig.config(LOSS, 1));
                Rig first = rigWith(Rig.config(LOSS, 1).optMaxSteps(2));
                Rig strict = rigWith(Rig.config(LOSS, 1));
                Rig lenient = rigWith(Rig.config(LOSS, 1).optStrictResume(false))) {
            EasyTrain.fit(unbroken.trainer, 1, new Batches(unbroken, 0), null);
            EasyTrain.fit(first.trainer, 1, new Batches(first, 0), null, folder, 0);
            Dataset movedOn = new Batches(strict, 2);
            assertRefused(
                    CheckpointException.class,
                    "optStrictResume(false)",
                    () -> EasyTrain.fit(strict.trainer, 1, movedOn, null, folder, 0));
            EasyTrain.fit(lenient.trainer, 1, new Batches(lenient, 2), null, folder, 0);
            assertArrayEquals(unbroken.weights(), lenient.weights());
        }
    }

    @Test
    void aLiveTrainerIsNotRolledBackUnlessItLoadsTheFileItself() throws Exception {
        try (Rig rig = rigWith(Rig.config(LOSS, 1))) {
            Dataset data = USUAL.apply(rig);
            EasyTrain.fit(rig.trainer, 1, data, null, folder, 0);
            EasyTrain.fit(rig.trainer, 2, data, null, folder, 0);
            rig.train(4);
            float[] before = rig.weights();
            assertRefused(
                    CheckpointException.class,
                    "is of step 6, but this trainer is at step 7",
                    () -> EasyTrain.fit(rig.trainer, 3, data, null, folder, 0));
            assertArrayEquals(before, rig.weights());
            rig.trainer.load(folder.resolve("batch-000000006.safetensors"));
            EasyTrain.fit(rig.trainer, 3, data, null, folder, 0);
            assertEquals(9, rig.trainer.session().steps());
        }
    }
}
