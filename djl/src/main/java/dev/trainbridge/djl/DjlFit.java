package dev.trainbridge.djl;

import ai.djl.nn.Block;
import ai.djl.nn.LambdaBlock;
import ai.djl.training.EasyTrain;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.Dataset;
import ai.djl.translate.Batchifier;
import ai.djl.translate.TranslateException;
import ai.djl.util.RandomUtils;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.fit.LastFit;
import dev.trainbridge.internal.fit.Plan;
import dev.trainbridge.internal.fit.RunIdentity;
import dev.trainbridge.internal.fit.Trainee;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.Session;
import java.io.Closeable;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.Stream;

/**
 * One of DJL's trainers and its data, as the loop drives them.
 *
 * @param validation null if there is none
 */
record DjlFit(DjlTrainer trainer, Dataset train, Dataset validation)
        implements Trainee<Batch, TranslateException> {
    private static final String STRICT = "trainbridge.strictResume";

    @Override
    public Session session() {
        return trainer.training().session;
    }

    @Override
    public Plan plan() {
        boolean isStrict = Settings.isOn(STRICT, true);
        return new Plan(trainer.maxSteps, 0, trainer.batchesPerStep, null, false, isStrict);
    }

    @Override
    public Iterator<Batch> batches() throws IOException, TranslateException {
        Iterable<Batch> batches = trainer.iterateDataset(train);
        return trainer.batchesPerStep == 1
                ? batches.iterator()
                : new Iterator<>() {
                    private final Iterator<Batch> source = batches.iterator();

                    @Override
                    public boolean hasNext() {
                        return source.hasNext();
                    }

                    @Override
                    public Batch next() {
                        return lasting(source.next());
                    }
                };
    }

    @Override
    public void seed(long seed) {
        RandomUtils.RANDOM.setSeed(seed);
    }

    @Override
    public long rowsAfter(Batch batch, long before) {
        return before + batch.getSize();
    }

    @Override
    public void close(Batch batch) {
        batch.close();
    }

    @Override
    public boolean step(List<Batch> batches) {
        if (!batches.isEmpty()) {
            trainer.stepOn(batches);
        }
        return !batches.isEmpty();
    }

    @Override
    public void validate() throws IOException, TranslateException {
        if (validation != null) {
            Closeable average = trainer.extras.applyAverage();
            try (average) {
                EasyTrain.evaluateDataset(trainer, validation);
            }
        }
    }

    @Override
    public void endEpoch() {
        trainer.notifyListeners(listener -> listener.onEpoch(trainer));
    }

    @Override
    public long markOf(Batch batch) {
        return DatasetView.markOf(batch);
    }

    @Override
    public RunIdentity.Subject<TranslateException> subject() {
        return new RunIdentity.Subject<>(
                "DJL",
                new DatasetView(trainer, train),
                validation == null ? null : new DatasetView(trainer, validation),
                trainer.getLoss(),
                kindsIn(trainer.getModel().getBlock()).toList(),
                "set the property " + STRICT + " to false");
    }

    private static Stream<String> kindsIn(Block block) {
        if (block instanceof LambdaBlock lambda) {
            return Stream.of(lambda.getName());
        }
        List<Block> children = block.getChildren().values();
        return children.isEmpty()
                ? Stream.of(block.getClass().getSimpleName())
                : children.stream().flatMap(DjlFit::kindsIn);
    }

    @Override
    public AtomicReference<LastFit> lastFit() {
        return trainer.training().lastFit;
    }

    @Override
    public void save(RemoteTrainer.Destination destination, Map<String, ?> position) {
        Checkpoints.save(trainer, destination, position);
    }

    @Override
    public Map<?, ?> load(Path file) {
        return trainer.extras.load(file, true, () -> Checkpoints.load(trainer, file));
    }

    /** DJL's data sets close a batch when the next is fetched, and a step needs several at once. */
    private Batch lasting(Batch batch) {
        try (batch) {
            return new Batch(
                    trainer.getManager().newSubManager(),
                    batch.getData(),
                    batch.getLabels(),
                    batch.getSize(),
                    Batchifier.STACK,
                    Batchifier.STACK,
                    batch.getProgress(),
                    batch.getProgressTotal(),
                    batch.getIndices());
        }
    }
}
