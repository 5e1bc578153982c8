package dev.trainbridge.internal.array;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.remote.Inputs;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.remote.RemoteArrays;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import java.util.stream.LongStream;

/** Gets one graph's inputs to a device. What it is likely to need again stays there. */
public final class Transfer {
    private static final int MOST_SPARE_BYTES = 256 << 20;

    private final Python python;
    private final Place place;
    private final List<Node> nodes;
    private final long[] sources;
    private final List<Payload> payloads = new ArrayList<>();

    private Transfer(Python python, Place place, List<Node> nodes) {
        this.python = python;
        this.place = place;
        this.nodes = nodes;
        sources = new long[nodes.size()];
    }

    /**
     * Makes a call with a request's inputs.
     *
     * @param place null if all must be sent, and none may stay
     */
    public static <T> T feed(
            Python python, Place place, Executor.Request request, Function<Inputs, T> call) {
        List<Node> nodes = request.inputs();
        Backlog.compute(nodes, place == null);
        for (Node node : nodes) {
            // Threads that begin with one model at once must not each send its weights.
            if (place != null && node.isWeight && node.residentAt(place) == null) {
                synchronized (node.uploading) {
                    if (node.residentAt(place) == null) {
                        return new Transfer(python, place, nodes).make(request, call);
                    }
                }
                break;
            }
        }
        return new Transfer(python, place, nodes).make(request, call);
    }

    /** Brings nodes to the host, apart from those that are still to be had from a recording. */
    static void bringHome(List<Node> nodes) {
        Backlog.compute(nodes, true);
        Map<Place, List<Node>> byPlace = new LinkedHashMap<>();
        for (Node node : nodes) {
            if (!node.isOnHost() && node.isResident()) {
                byPlace.computeIfAbsent(residentOf(node).place, place -> new ArrayList<>())
                        .add(node);
            }
        }
        byPlace.forEach(Transfer::read);
    }

    private static void read(Place place, List<Node> nodes) {
        long[] handles = new long[nodes.size()];
        List<Object> layouts = new ArrayList<>();
        for (Node node : nodes) {
            Limits.requireFit(node.shape, node.type);
            handles[layouts.size()] = residentOf(node).handle;
            layouts.add(List.of(Bridge.typeName(node.type), node.shape.getShape()));
        }
        Iterator<Payload> values =
                RemoteArrays.read(residentOf(nodes.get(0)).python, place, handles, layouts)
                        .iterator();
        nodes.forEach(node -> node.fill(values.next().buffer()));
    }

    private static Resident residentOf(Node node) {
        Resident resident = node.residentAt(null);
        if (resident == null) {
            throw new EngineException(
                    "Python has ended, and with it the only copy of an array of shape "
                            + node.shape
                            + ". Compute it again. To keep an array through a crash, read it"
                            + " once.");
        }
        return resident;
    }

    private <T> T make(Executor.Request request, Function<Inputs, T> call) {
        List<Node> away = new ArrayList<>();
        for (Node node : nodes) {
            // On the CPU, what proves to be long-lived is made safe from a crash.
            boolean staysAway = isThere(node) && (place.isGpu() || node.uses < 2);
            if (!node.isOnHost() && !staysAway) {
                away.add(node);
            }
        }
        if (!away.isEmpty()) {
            bringHome(away);
        }
        for (int i = 0; i < sources.length; i++) {
            sources[i] = sourceOf(nodes.get(i));
        }
        T result;
        try {
            result = call.apply(new Inputs(request.scalars(), sources, payloads));
        } catch (EngineException e) {
            if (Bridge.wasUnanswered(e)) {
                LongStream.of(sources)
                        .filter(source -> source < 0)
                        .forEach(source -> RemoteArrays.forget(python, -source));
            }
            throw e;
        }
        for (int i = 0; i < sources.length; i++) {
            if (sources[i] < 0) {
                nodes.get(i).add(new Resident(nodes.get(i), python, place, -sources[i]));
            }
        }
        return result;
    }

    private boolean isThere(Node node) {
        Resident resident = place == null ? null : node.residentAt(place);
        return resident != null && resident.python == python;
    }

    private long sourceOf(Node node) {
        boolean isUsedAgain = node.uses > 0;
        node.uses = Math.min(node.uses + 1, 2);
        if (isThere(node)) {
            return node.residentAt(place).handle;
        }
        payloads.add(node.payload());
        boolean stays = place != null && (node.isWeight || isUsedAgain && mayStay(node));
        return stays ? -Resident.newHandle() : 0;
    }

    /** Batches that a program keeps on the host must not fill a card, or the host's memory. */
    private boolean mayStay(Node node) {
        return place.isGpu()
                ? node.isOfAGpu
                : !node.isSmall() && Resident.liveBytes() + node.bytes() <= MOST_SPARE_BYTES;
    }
}
