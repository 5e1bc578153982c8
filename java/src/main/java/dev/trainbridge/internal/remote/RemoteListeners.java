package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.files.Home;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Python's listeners for one of Java's trainers. Each call names where the weights are now. */
public record RemoteListeners(long handle) {
    /** Takes each listener's keyword arguments, by the name of its class. */
    public static RemoteListeners open(RemoteWorld world, String engine, Map<String, ?> settings) {
        Map<String, ?> request =
                Map.of("handle", world.handle(), "engine", engine, "settings", settings);
        return new RemoteListeners(
                Bridge.open("open_listeners", request, List.of()).number("handle"));
    }

    /** Has them begin, and has that trainer's checkpoints hold their state. */
    public void follow(RemoteTrainer trainer) {
        call("listen", trainer, Map.of());
    }

    public void noteStep(RemoteTrainer trainer) {
        call("note_step", trainer, Map.of());
    }

    public void noteEpoch(RemoteTrainer trainer, Map<String, Float> results) {
        call("note_epoch", trainer, Map.of("results", results));
    }

    /** Gives the devices the average of the weights, or their own weights back. */
    public void lendAverage(RemoteTrainer trainer, boolean lent) {
        call("lend_average", trainer, Map.of("lent", lent));
    }

    /** Takes their state from a checkpoint that the trainer has just loaded. */
    public void restore(RemoteTrainer trainer, Path file, boolean resumes) {
        call("restore_listeners", trainer, Map.of("path", Home.absolute(file), "resumes", resumes));
    }

    public void close(boolean hasFailed) {
        Map<String, ?> request = Map.of("handle", handle, "has_failed", hasFailed);
        if (!Bridge.finish(handle, () -> Bridge.call("close_listeners", request))) {
            Bridge.abandon(handle);
        }
    }

    private void call(String operation, RemoteTrainer trainer, Map<String, ?> arguments) {
        Map<String, Object> request = new HashMap<>(arguments);
        request.putAll(Map.of("handle", trainer.handle(), "listeners", handle));
        Bridge.call(operation, request);
    }
}
