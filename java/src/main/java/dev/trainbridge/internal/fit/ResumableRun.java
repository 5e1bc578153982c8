package dev.trainbridge.internal.fit;

import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.remote.RemoteFolder;
import dev.trainbridge.internal.session.Ranks;
import java.io.IOException;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/** A fit that keeps checkpoints in a folder, and goes on from the last one there. */
public final class ResumableRun<B, X extends Exception> implements Loop.Keeper<B> {
    private final Trainee<B, X> trainee;
    private final Plan plan;
    private final int every;
    private final Standing standing = new Standing();
    private final Results results;
    private RemoteFolder folder;
    private RunIdentity<X> identity;
    private ShutdownSave guard;
    private double least = Double.POSITIVE_INFINITY;
    private long unlike; // How many of the first results are of other data, or of another loss.
    private boolean unsaved;

    private ResumableRun(Trainee<B, X> trainee, Results results, int every) {
        Settings.check(
                every >= 0, "checkpointEvery is " + every + ". Give 0, or a number of steps.");
        this.trainee = trainee;
        this.results = results;
        this.every = every;
        plan = trainee.plan();
    }

    /** Saves after each epoch, on Ctrl-C or SIGTERM, and every so many steps unless that is 0. */
    public static <B, X extends Exception> void fit(
            Trainee<B, X> trainee, Results results, int epochs, Path path, int every)
            throws IOException, X {
        new ResumableRun<>(trainee, results, every).fit(path, epochs);
    }

    private void fit(Path path, int epochs) throws IOException, X {
        Loop<B, X> loop = new Loop<>(trainee, standing, this);
        Ranks ranks = trainee.session().ranks();
        identity = new RunIdentity<>(trainee, path, epochs);
        folder = ranks.world().openFolder(path);
        boolean hasFailed = true;
        try (ShutdownSave opened = new ShutdownSave(() -> save(false), ranks)) {
            guard = opened;
            boolean beginsAgain = identity.admit(folder);
            folder.latest().ifPresent(latest -> resume(trainee.load(latest), beginsAgain));
            if (folder.latest().isPresent() && loop.isOver(epochs)) {
                identity.warn(RunIdentity.HAS_ENDED);
            }
            go(loop, epochs, ranks);
            hasFailed = false;
        } finally {
            identity.leave(hasFailed);
            folder.close();
        }
    }

    private void go(Loop<B, X> loop, int epochs, Ranks ranks) throws IOException, X {
        try {
            loop.go(epochs);
        } catch (WorkerException e) {
            // A signal to a job may end another rank first, which fails this one's next step.
            if (ranks.size() > 1 && ranks.rank() == 0) {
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
    public Iterator<B> beginEpoch(Iterator<B> source) {
        EpochBatches<B> batches = new EpochBatches<>(source, trainee::markOf);
        guard.undisturbed(
                () -> {
                    if (identity.beginEpoch(standing.epochSeed, batches.markOfFirst())) {
                        standing.beginEpochAgain();
                    }
                    if (identity.takeOtherScores()) {
                        least = Double.POSITIVE_INFINITY;
                        unlike = results.size();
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
                    int before = results.size();
                    try {
                        results.add(change);
                    } finally { // Early stopping throws.
                        if (results.size() > before) {
                            saveResults();
                        }
                    }
                    requireMonitor();
                });
    }

    @Override
    public void turn(Runnable change) {
        guard.undisturbed(change);
    }

    private void saveResults() {
        double watched = watched();
        boolean best = results.size() == unlike + 1 || watched < least;
        least = watched < least ? watched : least;
        unsaved = true;
        save(best);
    }

    /** Returns a value of which less is better. */
    private double watched() {
        Map<String, Float> latest = results.latest();
        if (plan.monitor() != null) {
            return latest.getOrDefault(plan.monitor(), Float.NaN) * (plan.maximize() ? -1 : 1);
        }
        float validated = latest.getOrDefault("validate_loss", Float.NaN);
        return Float.isNaN(validated) ? latest.getOrDefault("train_loss", Float.NaN) : validated;
    }

    private void requireMonitor() {
        if (plan.monitor() != null && results.size() == 1 && Double.isNaN(watched())) {
            Map<String, Float> found = new TreeMap<>(results.latest());
            found.values().removeIf(value -> value.isNaN());
            throw new IllegalStateException(
                    "There is no result \""
                            + plan.monitor()
                            + "\" to choose the best checkpoint by, among "
                            + found.keySet()
                            + ". Check the name, the validation data and the listeners. The run"
                            + " has been saved.");
        }
    }

    private void save(boolean best) {
        if (unsaved) {
            Map<String, Object> position = new HashMap<>(standing.position());
            position.putAll(results.position());
            position.putAll(identity.position());
            position.putAll(Map.of("best_loss", least, "unlike_results", unlike));
            trainee.save(folder.place(standing.attempts, best), position);
            unsaved = false;
        }
    }

    private void resume(Map<?, ?> position, boolean beginsAgain) {
        int stored = ((List<?>) position.get("history")).size();
        standing.restore(position, stored);
        if (beginsAgain) {
            standing.beginEpochAgain();
        }
        boolean isUnlike = identity.takeOtherScores();
        least = isUnlike ? Double.POSITIVE_INFINITY : (Double) position.get("best_loss");
        unlike =
                isUnlike
                        ? stored
                        : position.get("unlike_results") instanceof Long count ? count : 0;
        Results.Epoch goingOn = isUnlike ? Results.Epoch.GOES_ON_UNLIKE : Results.Epoch.GOES_ON;
        results.restore(position, unlike, beginsAgain ? Results.Epoch.BEGINS : goingOn)
                .ifPresent(identity::noteUnrestored);
    }
}
