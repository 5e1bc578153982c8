package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.remote.Place;
import java.util.List;
import java.util.Queue;

/** Devices that hold a block's weights, and run graphs. */
public interface Executor {
    /**
     * A graph and what it is fed.
     *
     * @param graph which is the same whenever only the scalars and the arrays' values differ
     * @param goal what becomes of the graph's target and scores, or null
     */
    record Request(Graph graph, List<Number> scalars, List<Node> inputs, Goal goal) {
        /** Brings the inputs to the host. */
        public List<Payload> payloads() {
            Transfer.bringHome(inputs);
            return inputs.stream().map(Node::payload).toList();
        }
    }

    /** The number under which a run's results are kept, and those that were asked for. */
    record Ran(long run, List<Payload> arrays) {}

    /** Returns the position of a weight that the devices hold, or -1. */
    int indexOf(HostArray weight);

    /** Tells whether to keep a result costs a copy, as it does out of a CUDA graph. */
    boolean copiesWhatItKeeps();

    Ran run(Request request);

    /** Brings results that were kept to the host. */
    List<Payload> fetch(long run, int[] positions);

    /** Returns the card on which its graphs' inputs may stay between calls, or null. */
    Place card();

    /** Has results that were kept put together on that card, to stay under these handles. */
    void leaveOnCard(long run, int[] positions, long[] handles);

    Python python();

    /** Lets the devices drop a run's results, with the next request. */
    void forget(long run);

    /** Returns the closed recordings whose results the devices still keep. */
    Queue<Recording> parked();
}
