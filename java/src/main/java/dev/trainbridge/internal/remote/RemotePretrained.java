package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Reply;
import dev.trainbridge.internal.files.Home;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** What a {@link RemoteBlock} can do besides, if it is a Hugging Face model. */
public record RemotePretrained(long handle) {
    public String task() {
        return Bridge.call("pretrained_task", Map.of("handle", handle)).text("task");
    }

    /** Returns the outputs for such inputs, or null if only a call can tell. */
    public List<RemoteBlock.Layout> foresee(List<String> names, List<RemoteBlock.Layout> inputs) {
        List<long[]> shapes = inputs.stream().map(input -> input.shape().getShape()).toList();
        Map<String, ?> request = Map.of("handle", handle, "names", names, "shapes", shapes);
        Object outputs = Bridge.call("pretrained_foresee", request).value("outputs");
        return outputs == null ? null : RemoteBlock.layoutsIn(outputs);
    }

    public long[] encode(String text) {
        Reply reply = Bridge.call("pretrained_encode", Map.of("handle", handle, "text", text));
        return reply.list("ids").stream().mapToLong(id -> (Long) id).toArray();
    }

    public String decode(long[] prompt, long[] ids) {
        Map<String, ?> request = Map.of("handle", handle, "prompt", prompt, "ids", ids);
        return Bridge.call("pretrained_decode", request).text("text");
    }

    /** Writes it with these values for the weights at these indices. */
    public void save(Path folder, List<Integer> indices, List<Payload> values) {
        Map<String, ?> request =
                Map.of("handle", handle, "folder", Home.absolute(folder), "indices", indices);
        Bridge.call("pretrained_save", request, values);
    }
}
