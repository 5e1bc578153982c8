package dev.trainbridge.djl;

import ai.djl.engine.EngineException;
import ai.djl.training.EasyTrain;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.EarlyStoppingListener;
import ai.djl.training.listener.EpochTrainingListener;
import ai.djl.training.listener.EvaluatorTrainingListener;
import ai.djl.translate.TranslateException;
import ai.djl.util.RandomUtils;
import dev.trainbridge.engine.CheckpointException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.remote.RemoteFolder;
import dev.trainbridge.internal.resume.EpochBatches;
import dev.trainbridge.internal.resume.RunIdentity;
import dev.trainbridge.internal.training.Session;
import dev.trainbridge.internal.training.ShutdownSave;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** DJL's fit, with checkpoints in a folder. It goes on from the last one there. */
final class ResumableFit {
    private static final String STRICT = "trainbridge.strictResume";

    private final DjlTrainer trainer;
    private final Path path;
    private final int every;
    private final List<Map<?, ?>> history = new ArrayList<>(); // Each epoch's evaluations.
    private final Accumulators accumulators;
    private RunIdentity identity;
    private RemoteFolder folder;
    private long epochSeed;
    private long batch;
    private long rows;
    private long batchesEver;
    private double bestLoss = Double.POSITIVE_INFINITY;
    private long unlike; // How many of the first epochs are of other data, or of another loss.
    private boolean hasPartialTotals; // This epoch's lack the batches before a checkpoint.
    private boolean unsaved;

    ResumableFit(DjlTrainer trainer, Path path, int every) {
        Settings.check(
                every >= 0, "checkpointEvery is " + every + ". Give 0, or a number of steps.");
        trainer.training().requireSchedule();
        this.trainer = trainer;
        this.path = path;
        this.every = every;
        accumulators = new Accumulators(trainer.getEvaluators());
    }

    void fit(int epochs, Dataset train, Dataset validation) throws IOException, TranslateException {
        Session session = trainer.training().placement.session;
        identity = new RunIdentity(session, path, subject(epochs, train, validation));
        folder = Faults.asDjls(() -> session.ranks().world().openFolder(path));
        boolean hasFailed = true;
        try (ShutdownSave guard = new ShutdownSave(() -> save(false), session.ranks())) {
            epochSeed = Randomness.nextEpochSeed();
            boolean beginsAgain = admit();
            folder.latest().ifPresent(file -> resume(Checkpoints.load(trainer, file), beginsAgain));
            if (folder.latest().isPresent() && history.size() >= epochs) {
                identity.warn(RunIdentity.HAS_ENDED);
            }
            while (history.size() < epochs) {
                trainEpoch(train, guard);
                EasyTrain.evaluateDataset(trainer, validation);
                guard.undisturbed(this::endEpoch);
            }
            hasFailed = false;
        } catch (CheckpointException e) {
            throw new EngineException(e.getMessage(), e);
        } finally {
            identity.leave(hasFailed);
            folder.close();
        }
    }

    private RunIdentity.Subject subject(int epochs, Dataset train, Dataset validation) {
        return new RunIdentity.Subject(
                "DJL",
                epochs,
                new DatasetView(trainer, train),
                validation == null ? null : new DatasetView(trainer, validation),
                trainer.getLoss(),
                null,
                "",
                Setup.isOn(STRICT, true) ? "set the property " + STRICT + " to false" : null);
    }

    private boolean admit() throws IOException, TranslateException {
        Placement placement = trainer.training().placement;
        if (placement.session.steps() > 0) {
            placement.run(() -> {}); // So that weights edited by hand are compared as they are.
        }
        try {
            return identity.admit(folder);
        } catch (dev.trainbridge.translate.TranslateException e) {
            throw (TranslateException) e.getCause();
        }
    }

    private void trainEpoch(Dataset train, ShutdownSave guard)
            throws IOException, TranslateException {
        Randomness.seed(epochSeed);
        RandomUtils.RANDOM.setSeed(epochSeed);
        var batches =
                new EpochBatches<>(trainer.iterateDataset(train).iterator(), DatasetView::markOf);
        guard.undisturbed(() -> beginEpoch(batches.markOfFirst()));
        long seen = 0;
        long passed = 0;
        for (; seen < batch && batches.hasNext(); seen++) {
            try (Batch next = batches.next()) {
                passed += next.getSize();
            }
        }
        if (seen < batch || passed != rows) {
            identity.noteOtherBatches();
        }
        while (batches.hasNext()) {
            try (Batch next = batches.next()) {
                guard.undisturbed(() -> step(next));
            }
        }
    }

    private void beginEpoch(long markOfFirstBatch) {
        if (identity.beginEpoch(epochSeed, markOfFirstBatch)) {
            batch = 0;
            rows = 0;
        }
        if (identity.takeOtherScores()) {
            startANewBest();
        }
    }

    private void startANewBest() {
        bestLoss = Double.POSITIVE_INFINITY;
        unlike = history.size();
    }

    private void step(Batch next) {
        EasyTrain.trainBatch(trainer, next);
        trainer.step();
        unsaved = true;
        batch++;
        rows += next.getSize();
        batchesEver++;
        if (every > 0 && batchesEver % every == 0) {
            save(false);
        }
    }

    private void endEpoch() {
        try {
            trainer.notifyListeners(listener -> listener.onEpoch(trainer));
        } finally { // Early stopping throws.
            Map<String, Float> results =
                    new HashMap<>(trainer.getTrainingResult().getEvaluations());
            float validated = results.getOrDefault("validate_loss", Float.NaN);
            float trained =
                    hasPartialTotals ? Float.NaN : results.getOrDefault("train_loss", Float.NaN);
            float loss = Float.isNaN(validated) ? trained : validated;
            hasPartialTotals = false;
            history.add(results);
            boolean best = history.size() == unlike + 1 || loss < bestLoss;
            bestLoss = loss < bestLoss ? loss : bestLoss;
            batch = 0;
            rows = 0;
            unsaved = true;
            epochSeed = Randomness.nextEpochSeed();
            save(best);
        }
    }

    private void save(boolean best) {
        if (unsaved) {
            Map<String, Object> position = new HashMap<>(identity.position());
            position.putAll(Map.of("history", history, "best_loss", bestLoss));
            position.putAll(Map.of("batch", batch, "rows", rows, "batches_ever", batchesEver));
            position.putAll(Map.of("epoch_seed", epochSeed, "unlike_results", unlike));
            position.put("totals", accumulators.save());
            position.put("partial_totals", hasPartialTotals);
            Checkpoints.save(trainer, folder.place(batchesEver, best), position);
            unsaved = false;
        }
    }

    private void resume(Map<?, ?> position, boolean beginsAgain) {
        batch = beginsAgain ? 0 : (Long) position.get("batch");
        rows = beginsAgain ? 0 : (Long) position.get("rows");
        batchesEver = (Long) position.get("batches_ever");
        epochSeed = (Long) position.get("epoch_seed");
        bestLoss = (Double) position.get("best_loss");
        unlike = position.get("unlike_results") instanceof Long stored ? stored : 0;
        ((List<?>) position.get("history")).forEach(epoch -> history.add((Map<?, ?>) epoch));
        boolean hasOtherScores = identity.takeOtherScores();
        if (hasOtherScores) {
            startANewBest();
        }
        // A trainer that goes on with its own run has heard some of these epochs already.
        for (int epoch = trainer.getTrainingResult().getEpoch(); epoch < history.size(); epoch++) {
            replay(history.get(epoch), epoch < unlike);
        }
        accumulators.clear();
        if (batch == 0) {
            return;
        }
        if (hasOtherScores || !(position.get("totals") instanceof Map<?, ?> totals)) {
            hasPartialTotals = true;
            return;
        }
        List<String> lost = accumulators.restore(totals);
        hasPartialTotals = Boolean.TRUE.equals(position.get("partial_totals"));
        if (!lost.isEmpty()) {
            identity.noteUnrestored(
                    "it stopped inside an epoch, whose totals cannot be given back to "
                            + lost
                            + " (keep them as numbers, in maps by the accumulator's key)");
        }
    }

    /** These listeners' state follows from the results. Others must not hear an epoch twice. */
    private void replay(Map<?, ?> results, boolean isUnlike) {
        trainer.notifyListeners(
                listener -> {
                    if (listener instanceof EvaluatorTrainingListener evaluations) {
                        Map<String, Float> latest = evaluations.getLatestEvaluations();
                        results.forEach(
                                (name, value) ->
                                        latest.put((String) name, ((Number) value).floatValue()));
                    } else if (listener.getClass() == EpochTrainingListener.class
                            || listener instanceof EarlyStoppingListener && !isUnlike) {
                        listener.onEpoch(trainer);
                    }
                });
    }
}
