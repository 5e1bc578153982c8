package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Reply;
import dev.trainbridge.internal.files.Home;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/** The ranks of a job, as Python has joined them. */
public record RemoteWorld(long handle, int rank, int size) {
    /** Joins the other ranks, if there are any. */
    public static RemoteWorld join(double timeoutSeconds) {
        Reply reply = Bridge.open("join", Map.of("timeout", timeoutSeconds), List.of());
        Bridge.pythonOf(reply.number("handle")).hold();
        return new RemoteWorld(
                reply.number("handle"), (int) reply.number("rank"), (int) reply.number("size"));
    }

    /** Returns the value that rank 0 passed. */
    public long fromFirst(long value) {
        return Bridge.call("from_first", Map.of("handle", handle, "value", value)).number("value");
    }

    /** Returns what a loop has noted in a checkpoint, which may be nothing. */
    public Map<?, ?> savedPosition(Path file) {
        Map<String, ?> request = Map.of("handle", handle, "path", Home.absolute(file));
        return (Map<?, ?>) Bridge.call("saved_position", request).value("position");
    }

    /** Returns the input shapes that a checkpoint notes, which may be none. */
    public Shape[] savedInputs(Path file) {
        List<?> inputs =
                savedPosition(file).get("inputs") instanceof List<?> noted ? noted : List.of();
        return inputs.stream().map(Bridge::shapeOf).toArray(Shape[]::new);
    }

    /** Opens and locks a run's folder. */
    public RemoteFolder openFolder(Path folder) {
        Reply reply =
                Bridge.open(
                        "open_folder",
                        Map.of("handle", handle, "path", Home.absolute(folder)),
                        List.of());
        return new RemoteFolder(
                reply.number("handle"), Optional.ofNullable(reply.text("latest")).map(Path::of));
    }

    /** Leaves the other ranks. */
    public void close() {
        Bridge.release(handle);
        if (size == 1) { // A job keeps its child, since a new one could not join it again.
            Bridge.pythonOf(handle).release();
        }
    }
}
