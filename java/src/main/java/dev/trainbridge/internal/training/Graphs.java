package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Reply;
import dev.trainbridge.ndarray.NDList;
import java.nio.file.Path;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.function.BiConsumer;

/** Sends a session's Python side the traces that it asks for. */
record Graphs(long handle, Tracer tracer) {
    /** Sends a batch. Python alone knows how it will cut it, so it asks for the graphs it lacks. */
    Reply run(Tracer.Mode mode, NDList data, NDList labels, List<Boolean> trainable) {
        NDList arrays = new NDList(data).addAll(labels);
        List<Payload> payloads = payloadsOf(arrays);
        Map<String, ?> request =
                Map.of(
                        "handle",
                        handle,
                        "inputs",
                        data.size(),
                        "names",
                        namesOf(arrays),
                        "trainable",
                        trainable);
        String operation = mode.name().toLowerCase(Locale.ROOT);
        Reply reply = Bridge.call(operation, request, payloads);
        while (!reply.list("untraced").isEmpty()) {
            for (Object wanted : reply.list("untraced")) {
                Map<?, ?> shard = (Map<?, ?>) wanted;
                tracer.trace(
                        mode,
                        data,
                        labels,
                        (Long) shard.get("rows"),
                        sender("graph", shard.get("key")));
            }
            reply = Bridge.call(operation, request, payloads);
        }
        return reply;
    }

    /** Traces the block on a few numbers of rows, from which Python works out all the others. */
    void export(Path file, NDList example) {
        for (Object rows : Bridge.call("begin_export", Map.of("handle", handle)).list("rows")) {
            tracer.trace(
                    Tracer.Mode.PREDICT,
                    example,
                    new NDList(),
                    (Long) rows,
                    sender("export_graph", rows));
        }
        String path = file.toAbsolutePath().toString();
        Bridge.call(
                "export",
                Map.of("handle", handle, "path", path, "names", namesOf(example)),
                payloadsOf(example));
    }

    private static List<Payload> payloadsOf(NDList arrays) {
        return arrays.stream().map(array -> HostArray.of(array).payload()).toList();
    }

    private BiConsumer<Map<String, ?>, List<Payload>> sender(String operation, Object key) {
        return (graph, constants) ->
                Bridge.call(
                        operation, Map.of("handle", handle, "key", key, "graph", graph), constants);
    }

    private static List<String> namesOf(NDList arrays) {
        return arrays.stream().map(array -> Objects.toString(array.getName(), "")).toList();
    }
}
