package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Reply;
import java.util.List;
import java.util.Map;

/** An engine in Python, by its name. */
public record RemoteEngine(String name) {
    /**
     * The GPUs that the engine can use.
     *
     * @param own the ordinals of those that are this rank's
     * @param complaint why there are others that it cannot use, or null
     */
    public record Gpus(List<Integer> own, String complaint) {}

    /** Imports the engine. */
    public void load() {
        Bridge.call("load", Map.of("engine", name));
    }

    public Gpus gpus() {
        Reply reply = Bridge.call("gpus", Map.of("engine", name));
        return new Gpus(
                reply.list("own").stream().map(ordinal -> ((Long) ordinal).intValue()).toList(),
                reply.text("complaint"));
    }

    /** Throws unless the engine has all these devices. */
    public void checkDevices(List<String> devices) {
        Bridge.call("check_devices", Map.of("engine", name, "devices", devices));
    }
}
