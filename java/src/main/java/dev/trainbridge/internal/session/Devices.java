package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Executor;
import dev.trainbridge.internal.array.Graph;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Transfer;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.remote.RemoteTrainer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.stream.IntStream;

/** A Python trainer as recordings see it. It remembers which graphs Python has. Thread-safe. */
final class Devices implements Executor {
    private static final int MOST_GRAPHS = 128;

    private final Session session;
    private final RemoteTrainer remote;
    private final boolean captures;
    private final Map<Graph, Integer> slots = new LinkedHashMap<>(16, 0.75f, true);
    private final Deque<Integer> freeSlots = new ArrayDeque<>();
    private final Queue<Long> forgotten = new ConcurrentLinkedQueue<>();
    private final Queue<Recording> parked = new ConcurrentLinkedQueue<>();
    private volatile Weights weights;
    private List<Boolean> trainableSent;
    private long runs;
    private long graphsSent;

    Devices(Session session, RemoteTrainer remote, Weights weights, boolean captures) {
        this.captures = captures;
        this.session = session;
        this.remote = remote;
        startOver(weights);
    }

    /** Notes that Python has a new trainer, of these weights, and no graphs. */
    void startOver(Weights newer) {
        weights = newer;
        trainableSent = null;
        slots.clear();
        freeSlots.clear();
        IntStream.range(0, MOST_GRAPHS).forEach(freeSlots::add);
    }

    long graphsSent() {
        return graphsSent;
    }

    /** Tells whether a weight has been frozen or thawed since the last backward pass. */
    boolean trainableHasChanged() {
        return trainableSent != null && !trainableSent.equals(weights.trainable());
    }

    @Override
    public int indexOf(HostArray weight) {
        return weights.indexOf(weight);
    }

    @Override
    public boolean copiesWhatItKeeps() {
        return captures;
    }

    @Override
    public Ran run(Request request) {
        synchronized (session) {
            session.beforeRun();
            Integer known = slots.get(request.graph());
            if (known == null && freeSlots.isEmpty()) {
                freeSlots.add(slots.remove(slots.keySet().iterator().next()));
            }
            List<Long> gone = new ArrayList<>();
            for (Long number = forgotten.poll(); number != null; number = forgotten.poll()) {
                gone.add(number);
            }
            List<Boolean> trainable =
                    request.goal() == null || request.goal().target() == null
                            ? null
                            : weights.trainable();
            RemoteTrainer.Run run =
                    new RemoteTrainer.Run(
                            ++runs,
                            known == null ? freeSlots.element() : known,
                            known == null ? request.graph().text() : null,
                            gone,
                            Objects.equals(trainable, trainableSent) ? null : trainable,
                            request.goal() == null ? null : request.goal().kind().name());
            RemoteTrainer.Ran ran;
            try {
                ran =
                        Transfer.feed(
                                python(),
                                session.placeOfInputs(),
                                request,
                                inputs ->
                                        remote.run(
                                                run,
                                                inputs.areAllSent()
                                                        ? null
                                                        : session.placeOfInputs(),
                                                inputs));
            } catch (RuntimeException e) {
                // How far Python came is not known, so all of it is said again.
                forgotten.addAll(gone);
                forgotten.add(runs);
                trainableSent = null;
                session.afterFailure(request.goal(), e);
                throw e;
            }
            if (known == null) {
                slots.put(request.graph(), freeSlots.remove());
                graphsSent++;
            }
            trainableSent = trainable == null ? trainableSent : trainable;
            session.afterRun(request.goal(), ran.totals());
            return new Ran(runs, ran.arrays());
        }
    }

    @Override
    public List<Payload> fetch(long run, int[] positions) {
        return remote.fetch(run, positions);
    }

    @Override
    public Place card() {
        Place place = session.placeOfInputs();
        return place != null && place.isGpu() ? place : null;
    }

    @Override
    public void leaveOnCard(long run, int[] positions, long[] handles) {
        remote.leave(run, positions, card(), handles);
    }

    @Override
    public Python python() {
        return Bridge.pythonOf(remote.handle());
    }

    @Override
    public void forget(long run) {
        forgotten.add(run);
    }

    @Override
    public Queue<Recording> parked() {
        return parked;
    }
}
