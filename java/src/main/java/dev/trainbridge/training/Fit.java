package dev.trainbridge.training;

import dev.trainbridge.internal.fit.LastFit;
import dev.trainbridge.internal.fit.Plan;
import dev.trainbridge.internal.fit.RunIdentity;
import dev.trainbridge.internal.fit.Trainee;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.LambdaBlock;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.translate.TranslateException;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.Stream;

/**
 * One of our trainers and its data, as the loop drives them.
 *
 * @param validation null if there is none
 */
record Fit(Trainer trainer, Dataset train, Dataset validation)
        implements Trainee<Batch, TranslateException> {
    @Override
    public Session session() {
        return trainer.session();
    }

    @Override
    public Plan plan() {
        return trainer.plan();
    }

    @Override
    public Iterator<Batch> batches() throws IOException, TranslateException {
        return trainer.iterateDataset(train).iterator();
    }

    @Override
    public long rowsAfter(Batch batch, long before) {
        return batch.getProgress();
    }

    @Override
    public void close(Batch batch) {
        batch.close();
    }

    @Override
    public boolean step(List<Batch> batches) {
        batches.forEach(batch -> EasyTrain.trainBatch(trainer, batch));
        // A rank that has run out of batches goes on serving the others, until all have.
        trainer.batches().sitOut(plan().batchesPerStep() - Math.max(batches.size(), 1));
        if (batches.isEmpty()) {
            return trainer.batches().stepForOtherRanks();
        }
        trainer.stepPatiently();
        return true;
    }

    @Override
    public void validate() throws IOException, TranslateException {
        EasyTrain.evaluateDataset(trainer, validation);
    }

    @Override
    public void endEpoch() {
        trainer.log().noteEpoch();
        trainer.notifyListeners(listener -> listener.onEpoch(trainer));
    }

    @Override
    public void fail(RuntimeException failure) {
        session().announce(failure);
    }

    @Override
    public long markOf(Batch batch) {
        return DatasetView.markOf(batch);
    }

    @Override
    public RunIdentity.Subject<TranslateException> subject() {
        return new RunIdentity.Subject<>(
                "Java",
                new DatasetView(trainer, train),
                validation == null ? null : new DatasetView(trainer, validation),
                trainer.getLoss(),
                kindsIn(trainer.getModel().getBlock()).toList(),
                "set optStrictResume(false)");
    }

    private static Stream<String> kindsIn(Block block) {
        if (block instanceof LambdaBlock lambda) {
            return Stream.of(lambda.getName());
        }
        List<Block> children = block.getChildren().values();
        return children.isEmpty()
                ? Stream.of(block.getClass().getSimpleName())
                : children.stream().flatMap(Fit::kindsIn);
    }

    @Override
    public AtomicReference<LastFit> lastFit() {
        return trainer.lastFit();
    }

    @Override
    public void save(RemoteTrainer.Destination destination, Map<String, ?> position) {
        trainer.log().save(destination, position);
    }

    @Override
    public Map<?, ?> load(Path file) {
        return trainer.log().load(file, false, true);
    }
}
