package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.Gradient;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Parameter;
import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.function.Consumer;
import java.util.stream.IntStream;

/** A block's parameters, while a session's devices hold their newest values. */
final class Weights {
    private final Map<Parameter, String> names = new LinkedHashMap<>();
    private final Set<Parameter> parameters = names.keySet();
    private final List<HostArray> arrays = new ArrayList<>();

    private final Map<HostArray, Integer> indices = new IdentityHashMap<>();
    private final boolean keeping;
    private long changesSent;

    /** A session either keeps the weights, or only reads them and follows their keeper. */
    Weights(Block block, boolean keeping) {
        this.keeping = keeping;
        // A block that is used twice lists its parameters twice.
        block.getParameters().forEach(pair -> names.putIfAbsent(pair.getValue(), pair.getKey()));
        parameters.forEach(parameter -> arrays.add(HostArray.of(parameter.getArray())));
        IntStream.range(0, arrays.size()).forEach(i -> indices.put(arrays.get(i), i));
    }

    /** Ends the charge of any keeper but this one. */
    void takeOverFor(HostArray.Keeper keeper) {
        arrays.stream().filter(array -> array.keeper() != keeper).forEach(HostArray::reclaim);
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

    List<String> ids() {
        return parameters.stream().map(Parameter::getId).toList();
    }

    List<HostArray> arrays() {
        return arrays;
    }

    List<String> names() {
        return List.copyOf(names.values());
    }

    List<Boolean> trainable() {
        List<Boolean> flags = new ArrayList<>(arrays.size());
        for (HostArray array : arrays) {
            flags.add(array.hasGradient());
        }
        return flags;
    }

    /** Sends the host's values, which are those of one step even while another thread trains. */
    void send(Consumer<List<Payload>> receiver) {
        whileStill(
                arrays,
                () -> {
                    List<Payload> payloads = arrays.stream().map(HostArray::payload).toList();
                    long changes = changes();
                    receiver.accept(payloads);
                    changesSent = changes;
                });
    }

    /** Runs something while no trainer of these arrays can step. */
    static void whileStill(List<HostArray> arrays, Runnable action) {
        Runnable locked = action;
        for (HostArray.Keeper keeper :
                arrays.stream()
                        .map(HostArray::keeper)
                        .filter(Objects::nonNull)
                        .distinct()
                        .toList()) {
            Runnable inner = locked;
            locked =
                    () -> {
                        synchronized (keeper) {
                            inner.run();
                        }
                    };
        }
        locked.run();
    }

    /** Tells whether the host has values that the devices have not been sent. */
    boolean changedOnHost() {
        if (!keeping) {
            arrays.stream()
                    .map(HostArray::keeper)
                    .filter(Objects::nonNull)
                    .distinct()
                    .forEach(
                            HostArray.Keeper
                                    ::refresh); // Has a running trainer bring its newest home.
        }
        return changes() != changesSent;
    }

    List<Boolean> statistics() {
        Set<Parameter.Type> running =
                Set.of(Parameter.Type.RUNNING_MEAN, Parameter.Type.RUNNING_VAR);
        return parameters.stream().map(parameter -> running.contains(parameter.getType())).toList();
    }

    long changes() {
        long changes = 0;
        for (HostArray array : arrays) {
            changes += array.changes(!keeping);
        }
        return changes;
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
