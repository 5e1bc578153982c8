package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Bridge;
import java.nio.file.Path;
import java.util.Map;
import java.util.Optional;

/** A run's folder, with the checkpoint that was its latest when it was opened. */
public record RemoteFolder(long handle, Optional<Path> latest) implements AutoCloseable {
    /** Returns the place of the checkpoint after so many batches. */
    public RemoteTrainer.Destination place(long batches, boolean best) {
        return new RemoteTrainer.Destination(
                "save_in_folder", Map.of("folder", handle, "batches", batches, "best", best));
    }

    /** Has the next save put the latest and the best in a subfolder first, and returns that. */
    public String keepEarlier(boolean withANewBest) {
        return Bridge.call("keep_earlier", Map.of("handle", handle, "new_best", withANewBest))
                .text("kept");
    }

    @Override
    public void close() {
        Bridge.release(handle);
    }
}
