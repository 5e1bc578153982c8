package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Parameter;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** A block's parameters, while a session's devices hold their newest values. */
final class Weights {
    private final Map<Parameter, String> names = new LinkedHashMap<>();
    private final Set<Parameter> parameters = names.keySet();
    private final List<HostArray> arrays = new ArrayList<>();

    private final boolean keeping;
    private long changesSent;

    /**
     * A session that keeps the weights takes them over from any other. One that only reads follows.
     */
    Weights(Block block, boolean keeping) {
        this.keeping = keeping;
        // A block that is used twice lists its parameters twice.
        block.getParameters().forEach(pair -> names.putIfAbsent(pair.getValue(), pair.getKey()));
        parameters.forEach(parameter -> arrays.add(HostArray.of(parameter.getArray())));
        if (keeping) {
            arrays.forEach(HostArray::reclaim);
        }
    }

    List<HostArray> arrays() {
        return arrays;
    }

    List<String> names() {
        return List.copyOf(names.values());
    }

    List<Boolean> trainable() {
        return parameters.stream().map(Parameter::requiresGradient).toList();
    }

    List<Payload> payloads() {
        List<Payload> payloads = arrays.stream().map(HostArray::payload).toList();
        changesSent = changes();
        return payloads;
    }

    /** Tells whether the host has values that the devices have not been sent. */
    boolean changedOnHost() {
        if (!keeping) {
            arrays.forEach(HostArray::payload); // Has a running trainer bring its newest home.
        }
        return changes() != changesSent;
    }

    List<Boolean> statistics() {
        Set<Parameter.Type> running =
                Set.of(Parameter.Type.RUNNING_MEAN, Parameter.Type.RUNNING_VAR);
        return parameters.stream().map(parameter -> running.contains(parameter.getType())).toList();
    }

    private long changes() {
        return arrays.stream().mapToLong(array -> array.changes(!keeping)).sum();
    }

    void setKeeper(HostArray.Keeper keeper) {
        arrays.forEach(array -> array.setKeeper(keeper));
    }

    void receive(List<Payload> newer) {
        for (int i = 0; i < arrays.size(); i++) {
            arrays.get(i).receive(newer.get(i));
            Buffers.release(newer.get(i).buffer());
        }
    }
}
