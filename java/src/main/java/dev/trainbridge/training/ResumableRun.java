package dev.trainbridge.training;

import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.remote.RemoteFolder;
import dev.trainbridge.internal.resume.EpochBatches;
import dev.trainbridge.internal.resume.RunIdentity;
import dev.trainbridge.internal.training.ShutdownSave;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.translate.TranslateException;
import java.io.IOException;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Iterator;
import java.util.Map;
import java.util.TreeSet;

/** A fit that keeps checkpoints in a folder, and goes on from the last one there. */
final class ResumableRun implements Run.Keeper {
    private final Trainer trainer;
    private final Plan plan;
    private final int every;
    private final Standing standing = new Standing();
    private final History history;
    private RemoteFolder folder;
    private RunIdentity identity;
    private ShutdownSave guard;
    private double least = Double.POSITIVE_INFINITY;
    private boolean unsaved;

    ResumableRun(Trainer trainer, int every) {
        Settings.check(
                every >= 0, "checkpointEvery is " + every + ". Give 0, or a number of steps.");
        this.trainer = trainer;
        this.every = every;
        plan = trainer.plan();
        history = new History(trainer);
    }

    void fit(Path path, int epochs, Dataset train, Dataset validation)
            throws IOException, TranslateException {
        Run run = new Run(trainer, standing, this, train, validation);
        identity = new RunIdentity(trainer.session(), path, subject(epochs, train, validation));
        folder = trainer.session().ranks().world().openFolder(path);
        boolean hasFailed = true;
        try (ShutdownSave opened = new ShutdownSave(() -> save(false), trainer.session().ranks())) {
            guard = opened;
            boolean beginsAgain = identity.admit(folder);
            folder.latest().ifPresent(latest -> resume(latest, beginsAgain));
            if (folder.latest().isPresent() && run.isOver(epochs)) {
                identity.warn(RunIdentity.HAS_ENDED);
            }
            go(run, epochs);
            hasFailed = false;
        } finally {
            identity.leave(hasFailed);
            folder.close();
        }
    }

    private RunIdentity.Subject subject(int epochs, Dataset train, Dataset validation) {
        return new RunIdentity.Subject(
                "Java",
                epochs,
                new DatasetView(trainer, train),
                validation == null ? null : new DatasetView(trainer, validation),
                trainer.getLoss(),
                plan.monitor(),
                criterion(),
                plan.isStrict() ? "set optStrictResume(false)" : null);
    }

    private void go(Run run, int epochs) throws IOException, TranslateException {
        try {
            run.go(epochs);
        } catch (WorkerException e) {
            // A signal to a job may end another rank first, which fails this one's next step.
            if (trainer.getWorldSize() > 1 && trainer.getRank() == 0) {
                saveAfter(e);
            }
            throw e;
        }
    }

    private void saveAfter(WorkerException failure) {
        try {
            guard.undisturbed(() -> save(false));
        } catch (RuntimeException alsoFailed) {
            failure.addSuppressed(alsoFailed);
        }
    }

    @Override
    public Iterator<Batch> beginEpoch(Iterator<Batch> source) {
        EpochBatches<Batch> batches = new EpochBatches<>(source, DatasetView::markOf);
        guard.undisturbed(
                () -> {
                    if (identity.beginEpoch(standing.epochSeed, batches.markOfFirst())) {
                        standing.beginEpochAgain();
                    }
                    if (identity.takeOtherScores()) {
                        least = Double.POSITIVE_INFINITY;
                        history.startANewBest();
                    }
                });
        return batches;
    }

    @Override
    public void foundOtherBatches() {
        identity.noteOtherBatches();
    }

    @Override
    public void step(Runnable change) {
        guard.undisturbed(
                () -> {
                    long before = standing.attempts;
                    change.run();
                    boolean stepped = standing.attempts > before;
                    unsaved |= stepped;
                    if (stepped && every > 0 && standing.attempts % every == 0) {
                        save(false);
                    }
                });
    }

    @Override
    public void results(Runnable change) {
        guard.undisturbed(
                () -> {
                    Map<String, Float> results = history.add();
                    double watched = watched(results);
                    boolean best = history.hasOneOfAKind() || watched < least;
                    least = watched < least ? watched : least;
                    unsaved = true;
                    try {
                        change.run();
                    } finally { // Early stopping throws.
                        history.clearTotals();
                        save(best);
                    }
                    requireMonitorAmong(results);
                });
    }

    @Override
    public void turn(Runnable change) {
        guard.undisturbed(change);
    }

    /** Returns a value of which less is better. */
    private double watched(Map<String, Float> results) {
        if (plan.monitor() != null) {
            return results.getOrDefault(plan.monitor(), Float.NaN) * (plan.maximize() ? -1 : 1);
        }
        float validated = results.get("validate_loss");
        return Float.isNaN(validated) ? results.get("train_loss") : validated;
    }

    private void requireMonitorAmong(Map<String, Float> results) {
        if (plan.monitor() != null && history.size() == 1 && Double.isNaN(watched(results))) {
            results.values().removeIf(value -> value.isNaN());
            throw new IllegalStateException(
                    "There is no result \""
                            + plan.monitor()
                            + "\" to choose the best checkpoint by, among "
                            + new TreeSet<>(results.keySet())
                            + ". Check the name, the validation data and the listeners. The run"
                            + " has been saved.");
        }
    }

    private String criterion() {
        return plan.monitor() == null
                ? ""
                : (plan.maximize() ? "most " : "least ") + plan.monitor();
    }

    private void save(boolean best) {
        if (unsaved) {
            Map<String, Object> position = new HashMap<>(standing.position());
            position.putAll(history.position());
            position.putAll(identity.position());
            position.put("best_loss", least);
            trainer.session().save(folder.place(standing.attempts, best), position);
            unsaved = false;
        }
    }

    private void resume(Path latest, boolean beginsAgain) {
        Map<?, ?> position = trainer.session().load(latest, false, true);
        boolean hasOtherScores = identity.takeOtherScores();
        least = hasOtherScores ? Double.POSITIVE_INFINITY : (Double) position.get("best_loss");
        history.restore(position, hasOtherScores);
        standing.restore(position, history.size());
        if (beginsAgain || hasOtherScores) {
            history.clearTotals();
        }
        if (beginsAgain) {
            standing.beginEpochAgain();
        }
    }
}
