package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Parameter;
import java.util.ArrayList;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;

/** A block's parameters, while a session's devices hold their newest values. */
final class Weights {
    private final Set<Parameter> parameters = new LinkedHashSet<>();
    private final List<HostArray> arrays = new ArrayList<>();

    /** Takes the weights over from any other session. */
    Weights(Block block) {
        // A block that is used twice lists its parameters twice.
        parameters.addAll(block.getParameters().values());
        parameters.forEach(parameter -> arrays.add(HostArray.of(parameter.getArray())));
        arrays.forEach(HostArray::reclaim);
    }

    List<HostArray> arrays() {
        return arrays;
    }

    List<Boolean> trainable() {
        return parameters.stream().map(Parameter::requiresGradient).toList();
    }

    List<Payload> payloads() {
        return arrays.stream().map(HostArray::payload).toList();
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
