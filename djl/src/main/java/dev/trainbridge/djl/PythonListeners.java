package dev.trainbridge.djl;

import ai.djl.training.TrainingConfig;
import ai.djl.training.listener.EarlyStoppingListener.EarlyStoppedException;
import ai.djl.translate.TranslateException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.remote.RemoteListeners;
import dev.trainbridge.internal.remote.RemoteWorld;
import dev.trainbridge.internal.session.Session;
import java.io.Closeable;
import java.io.IOException;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Consumer;
import java.util.function.Predicate;
import java.util.function.Supplier;

/**
 * A trainer's average of its weights, its logs and its trace, which are Python's own listeners. If
 * its configuration asks for none, nothing here crosses the bridge.
 */
final class PythonListeners implements AutoCloseable {
    static final String AVERAGE = "WeightAverage";
    static final String CSV = "CsvLog";
    static final String MLFLOW = "MLflow";
    static final String PROFILER = "Profiler";

    private final Supplier<Training> training;
    private final RemoteListeners remote; // Null if there are none.
    private final boolean averages;
    private volatile boolean hasBegun;
    private volatile boolean hasFailed;
    private volatile boolean isLent;

    /** The trainer may later be on other devices than the first, which the supplier then gives. */
    PythonListeners(TrainingConfig config, Session first, Supplier<Training> training) {
        this.training = training;
        Map<String, ?> settings = config instanceof TrainbridgeConfig ours ? ours.extras : Map.of();
        String engine = first.settings().engine();
        averages = settings.containsKey(AVERAGE);
        Settings.check(
                !settings.containsKey(PROFILER) || engine.equals("PyTorch"),
                "The profiler is PyTorch's. Leave optProfiler out, or set trainbridge.engine.");
        Settings.check(
                !(settings.containsKey(CSV) || settings.containsKey(MLFLOW))
                        || new Listeners(config.getTrainingListeners()).updateEvaluators(),
                "A log needs the evaluators' results. Add TrainingListener.Defaults.basic().");
        if (settings.containsKey(MLFLOW)) {
            Faults.run(() -> Bridge.offerExtra("mlflow", "mlflow"));
        }
        RemoteWorld world = first.ranks().world();
        remote =
                settings.isEmpty()
                        ? null
                        : Faults.asDjls(() -> RemoteListeners.open(world, engine, settings));
    }

    boolean averages() {
        return averages;
    }

    void step() {
        Training current = training.get();
        if (remote != null && !hasBegun) {
            // If a loop has never called its trainer, this starts the devices with its gradients.
            current.run(current.session::hasGradients);
            follow();
        }
        current.step();
        isLent = false;
        tell(session -> remote.noteStep(session.remote()));
    }

    void noteEpoch(Map<String, Float> results) {
        Map<String, Float> found = new HashMap<>(results);
        // DJL has NaN for all of an epoch's validation if there was none.
        Predicate<String> validates = name -> name.startsWith("validate_");
        if (found.keySet().stream().filter(validates).map(found::get).allMatch(x -> x.isNaN())) {
            found.keySet().removeIf(validates);
        }
        tell(session -> remote.noteEpoch(session.remote(), found));
    }

    /** Runs a fit. If the last one has failed, that is how a log's run ends. */
    void fit(Faults.Fitting fitting) throws IOException, TranslateException {
        if (isLent) {
            throw new IllegalStateException(
                    "fit was called while the model has the average. Close what applyAverage has"
                            + " returned first.");
        }
        hasFailed = true;
        try {
            Faults.fit(fitting);
            hasFailed = false;
        } catch (EarlyStoppedException e) {
            hasFailed = false;
            throw e;
        }
    }

    /** Has the trainer's next checkpoint hold their state. */
    void follow() {
        tell(session -> remote.follow(session.remote()));
    }

    /** Loads a checkpoint, and then their part of it. */
    Map<?, ?> load(Path file, boolean resumes, Supplier<Map<?, ?>> weights) {
        lend(false);
        Map<?, ?> position = weights.get();
        tell(session -> remote.restore(session.remote(), file, resumes));
        return position;
    }

    /** Gives the model the average, if there is one, until the result is closed. */
    Closeable applyAverage() {
        if (!averages || isLent) {
            return () -> {};
        }
        lend(true);
        return () -> lend(false);
    }

    @Override
    public void close() {
        isLent = false; // The model keeps the weights that it has.
        if (remote != null) {
            Faults.run(() -> remote.close(hasFailed));
        }
    }

    private void lend(boolean lent) {
        if (isLent != lent) {
            tell(own -> own.storage().change(() -> remote.lendAverage(own.remote(), lent)));
            isLent = lent;
        }
    }

    private void tell(Consumer<Session> news) {
        if (remote != null) {
            Training current = training.get();
            current.run(
                    () -> {
                        current.session.storage().prepareTo("train");
                        news.accept(current.session);
                    });
            hasBegun = true;
        }
    }
}
