package dev.trainbridge.internal.remote;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.bridge.Reply;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.LongStream;

/** The arrays that stay in a Python, and the graphs that run there without a trainer. */
public final class RemoteArrays {
    private static final int SWEEP_MILLISECONDS = 100;
    private static final Queue<Gone> GONE = new ConcurrentLinkedQueue<>();
    private static final AtomicBoolean IS_SWEEP_DUE = new AtomicBoolean();
    private static final ScheduledThreadPoolExecutor SWEEPER = newSweeper();

    private record Gone(Python python, long handle) {}

    /**
     * One run of a graph.
     *
     * @param text of the graph, or null if Python may know its number
     * @param staying for each result, the handle under which it stays, or 0
     * @param wanted the results that come back
     */
    public record Run(
            Place place, long number, String text, Inputs inputs, long[] staying, int[] wanted) {}

    private RemoteArrays() {}

    /** Returns null if Python does not know the graph. */
    public static List<Payload> compute(Python python, Run run) {
        long[] gone = takeGone(python);
        Map<String, Object> header = new HashMap<>();
        header.put("place", run.place.toString());
        header.put("number", run.number);
        header.put("graph", run.text);
        header.put("scalars", run.inputs.scalars());
        header.put("sources", run.inputs.sources());
        header.put("staying", run.staying);
        header.put("wanted", run.wanted);
        header.put("forgotten", gone);
        Reply reply = callWith(gone, python, "compute", header, run.inputs.payloads());
        return reply.header().containsKey("unknown") ? null : reply.arrays();
    }

    /** Brings arrays to the host. Each layout is a type's name and a shape. */
    public static List<Payload> read(Python python, Place place, long[] handles, List<?> layouts) {
        Map<String, ?> header =
                Map.of("place", place.toString(), "handles", handles, "layouts", layouts);
        return Bridge.call(python, "read", header, List.of()).arrays();
    }

    /** Has Python free an array: with the next graph, or else in a moment. It never waits. */
    public static void forget(Python python, long handle) {
        GONE.add(new Gone(python, handle));
        if (!IS_SWEEP_DUE.get() && IS_SWEEP_DUE.compareAndSet(false, true)) {
            SWEEPER.schedule(RemoteArrays::sweepInTurn, SWEEP_MILLISECONDS, TimeUnit.MILLISECONDS);
        }
    }

    /** Returns when Python has freed all that is forgotten, unless it is stuck. */
    public static void sweep() {
        GONE.removeIf(gone -> !gone.python.isAlive());
        Gone first = GONE.peek();
        if (first == null) {
            return;
        }
        try {
            Bridge.finish(first.python, () -> send(first.python));
        } catch (EngineException e) {
            if (first.python.isAlive()) { // Else all has been freed with it.
                throw e;
            }
        }
    }

    private static void send(Python python) {
        long[] gone = takeGone(python);
        callWith(gone, python, "forget", Map.of("handles", gone), List.of());
    }

    private static void sweepInTurn() {
        IS_SWEEP_DUE.set(false);
        sweep();
    }

    private static Reply callWith(
            long[] gone,
            Python python,
            String operation,
            Map<String, ?> header,
            List<Payload> arrays) {
        try {
            return Bridge.call(python, operation, header, arrays);
        } catch (EngineException e) {
            if (Bridge.wasUnanswered(e)) {
                LongStream.of(gone).forEach(handle -> forget(python, handle));
            }
            throw e;
        }
    }

    /** Only one Python lives at a time, so any other's arrays have gone with it. */
    private static long[] takeGone(Python python) {
        if (GONE.isEmpty() || !python.isAlive()) {
            return new long[0];
        }
        LongStream.Builder handles = LongStream.builder();
        for (Gone gone = GONE.poll(); gone != null; gone = GONE.poll()) {
            if (gone.python == python) {
                handles.add(gone.handle);
            }
        }
        return handles.build().toArray();
    }

    private static ScheduledThreadPoolExecutor newSweeper() {
        ScheduledThreadPoolExecutor sweeper =
                new ScheduledThreadPoolExecutor(
                        1,
                        task -> {
                            Thread thread = new Thread(task, "trainbridge-sweep");
                            thread.setDaemon(true);
                            return thread;
                        });
        sweeper.setKeepAliveTime(1, TimeUnit.SECONDS);
        sweeper.allowCoreThreadTimeOut(true);
        return sweeper;
    }
}
