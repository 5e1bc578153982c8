package dev.trainbridge.internal.array;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.remote.Inputs;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.remote.RemoteArrays;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/** One run of a graph on one device, with no trainer. */
final class Computation {
    private static final int MOST_GRAPHS = 512;
    private static final Map<Graph, Long> NUMBERS = new LinkedHashMap<>(16, 0.75f, true);
    private static final int MOST_OUTPUTS = 1 << 20;
    private static long graphs;

    private final Place place;
    private final List<Node> results = new ArrayList<>();
    private final LongStream.Builder staying = LongStream.builder();
    private final IntStream.Builder wanted = IntStream.builder();

    /** Where the outputs of a Python block's call have stayed, if they are too large to send. */
    record Stay(Python python, Place place, long firstHandle) {
        void attach(Node output, int index) {
            output.add(new Resident(output, python, place, firstHandle + index));
        }
    }

    Computation(Place place) {
        this.place = place;
    }

    /** Names the graph's next result. One that does not come to the host stays on the device. */
    void expect(Node result, boolean comesHome) {
        if (comesHome) {
            wanted.add(results.size());
        }
        staying.add(place.isGpu() || !comesHome ? Resident.newHandle() : 0);
        results.add(result);
    }

    /** Says that the graph ends in a call, whose outputs follow the results. */
    void expectCall() {
        staying.add(Resident.newHandles(MOST_OUTPUTS));
    }

    /** Gives each result its values, and returns what Python has said of any call. */
    BlockCall.Answer run(Executor.Request request) {
        long[] handles = staying.build().toArray();
        int[] coming = wanted.build().toArray();
        Python python = Bridge.hold(place.engine());
        List<Payload> values;
        try {
            values =
                    Transfer.feed(
                            python,
                            place,
                            request,
                            inputs -> send(python, request.graph(), inputs, handles, coming));
            for (int i = 0; i < coming.length; i++) {
                results.get(coming[i]).fill(values.get(i).buffer());
            }
            for (int i = 0; i < results.size(); i++) {
                if (handles[i] != 0) {
                    results.get(i).add(new Resident(results.get(i), python, place, handles[i]));
                }
            }
        } finally {
            python.release();
        }
        Resident.collectIfDue();
        long first = handles.length > results.size() ? handles[results.size()] : 0;
        return new BlockCall.Answer(
                values.subList(coming.length, values.size()), new Stay(python, place, first));
    }

    private List<Payload> send(
            Python python, Graph graph, Inputs inputs, long[] handles, int[] coming) {
        long number;
        boolean isNew;
        synchronized (NUMBERS) {
            long before = graphs;
            number = NUMBERS.computeIfAbsent(graph, key -> ++graphs);
            isNew = number > before;
            if (NUMBERS.size() > MOST_GRAPHS) {
                NUMBERS.remove(NUMBERS.keySet().iterator().next());
            }
        }
        Function<String, List<Payload>> call =
                text ->
                        RemoteArrays.compute(
                                python,
                                new RemoteArrays.Run(place, number, text, inputs, handles, coming));
        try {
            List<Payload> values = isNew ? null : call.apply(null);
            return values == null ? call.apply(graph.text()) : values;
        } catch (EngineException e) {
            if (Bridge.wasUnanswered(e)) {
                LongStream.of(handles)
                        .filter(handle -> handle != 0)
                        .forEach(handle -> RemoteArrays.forget(python, handle));
            }
            throw e;
        }
    }
}
