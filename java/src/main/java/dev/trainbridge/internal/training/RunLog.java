package dev.trainbridge.internal.training;

import dev.trainbridge.Model;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;

/** What a trainer's listeners know of its run, and its checkpoints carry for them. Thread-safe. */
public final class RunLog {
    private final Batches batches;
    private final Model model;
    private final AtomicInteger epochs = new AtomicInteger();
    private volatile String loggedAs;

    public RunLog(Batches batches, Model model) {
        this.batches = batches;
        this.model = model;
    }

    public Session session() {
        return batches.session();
    }

    /** Returns how many epochs a fit has ended, in this process or in the run that it resumed. */
    public int epochs() {
        return epochs.get();
    }

    public void noteEpoch() {
        epochs.incrementAndGet();
    }

    /** Returns the run in TensorBoard that further steps belong to, or null for a new one. */
    public String loggedAs() {
        return loggedAs;
    }

    public void logAs(String run) {
        loggedAs = run;
    }

    public void save(RemoteTrainer.Destination destination, Map<String, ?> position) {
        Map<String, Object> noted = new HashMap<>(position);
        noted.compute("logged_as", (key, none) -> loggedAs);
        session().storage().save(destination, noted);
    }

    /** Reads a checkpoint, and returns its position. A block without shapes takes the saved. */
    public Map<?, ?> load(Path file, boolean weightsOnly, boolean resuming) {
        Session session = session();
        synchronized (session) {
            if (!session.hasStarted() && !model.getBlock().isInitialized()) {
                Shape[] inputs = session.storage().savedInputs(file);
                if (inputs.length > 0) {
                    batches.initialize(inputs);
                }
            }
            int before = session.steps();
            Map<?, ?> position = session.storage().load(file, weightsOnly);
            if (resuming) {
                loggedAs = (String) position.get("logged_as");
            } else if (session.steps() < before) {
                loggedAs = null; // The steps that it would log again would hide those that it has.
            }
            return position;
        }
    }
}
