package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Gradient;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Keeper;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import java.util.stream.IntStream;

/** A network's weights, while a session's devices hold their newest values. */
final class Weights {
    private final List<Network.Weight> all;
    private final List<HostArray> arrays;
    private final Map<HostArray, Integer> indices = new IdentityHashMap<>();
    private final Map<String, ?> sharding;
    private long editsSent;

    Weights(Network network) {
        all = network.weights();
        sharding = network.sharding();
        arrays = all.stream().map(Network.Weight::array).toList();
        IntStream.range(0, arrays.size()).forEach(i -> indices.put(arrays.get(i), i));
    }

    /** Ends the charge of any keeper but this one. */
    void takeOverFor(Keeper keeper) {
        arrays.stream()
                .filter(array -> array.keeper() != keeper)
                .forEach(array -> Variable.of(array).reclaim());
    }

    int indexOf(HostArray array) {
        return indices.getOrDefault(array, -1);
    }

    List<Gradient> gradients() {
        List<Gradient> gradients = new ArrayList<>(arrays.size());
        for (HostArray array : arrays) {
            Gradient gradient = array.gradient();
            if (gradient != null) {
                gradients.add(gradient);
            }
        }
        return gradients;
    }

    /** Returns those whose gradients have come to the host. */
    List<HostArray> withGradientsOnHost() {
        List<HostArray> found = new ArrayList<>();
        for (HostArray array : arrays) {
            if (array.hasGradient() && array.gradient().pending() != null) {
                found.add(array);
            }
        }
        return found;
    }

    List<HostArray> arrays() {
        return arrays;
    }

    List<Boolean> trainable() {
        List<Boolean> flags = new ArrayList<>(arrays.size());
        for (HostArray array : arrays) {
            flags.add(array.hasGradient());
        }
        return flags;
    }

    void setKeeper(Keeper keeper) {
        arrays.forEach(array -> Variable.of(array).setKeeper(keeper));
    }

    void receive(List<Payload> newer) {
        for (int i = 0; i < arrays.size(); i++) {
            Variable.of(arrays.get(i)).receive(newer.get(i));
            Buffers.release(newer.get(i).buffer());
        }
    }

    List<String> names() {
        return all.stream().map(Network.Weight::name).toList();
    }

    List<Boolean> statistics() {
        return all.stream().map(Network.Weight::isStatistic).toList();
    }

    Map<String, ?> sharding() {
        return sharding;
    }

    /** Sends the host's values. */
    void send(Consumer<List<Payload>> receiver) {
        List<Payload> payloads = arrays.stream().map(HostArray::payload).toList();
        long edits = edits();
        receiver.accept(payloads);
        editsSent = edits;
    }

    /** Tells whether the host has values that the devices have not been sent. */
    boolean changedOnHost() {
        return edits() != editsSent;
    }

    long edits() {
        long edits = 0;
        for (HostArray array : arrays) {
            edits += Variable.of(array).edits();
        }
        return edits;
    }
}
