package dev.trainbridge.internal.array;

import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import java.lang.ref.WeakReference;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Supplier;

/**
 * The operations on loose arrays that one thread has made, and that nobody has needed yet. They run
 * together when a value is read or when many are waiting. One that {@link Deferrable could fail}
 * runs before its call returns. Each holds its operands as they were, so nothing can change them.
 */
final class Backlog {
    private static final int MOST_WAITING = 512;
    private static final int MOST_BYTES = 64 << 20;
    // Weakly, so that a server's threads keep nothing of an application that has been unloaded.
    private static final ThreadLocal<WeakReference<Backlog>> OWN = new ThreadLocal<>();

    // All these are for its own thread alone.
    private final List<Node> waiting = new ArrayList<>();
    private final List<Node> urgent = new ArrayList<>();
    private final List<HostArray> made = new ArrayList<>();
    private double bytes;
    private long serials;
    private int depth;

    private Backlog() {}

    static Backlog own() {
        WeakReference<Backlog> reference = OWN.get();
        Backlog backlog = reference == null ? null : reference.get();
        if (backlog == null) {
            backlog = new Backlog();
            OWN.set(new WeakReference<>(backlog));
        }
        return backlog;
    }

    /** Gives values to those of these nodes that wait in any backlog, and to no more than that. */
    static void compute(List<Node> nodes, boolean areRead) {
        for (int i = 0; i < nodes.size(); i++) {
            Node node = nodes.get(i);
            Backlog backlog = node.backlog;
            if (backlog != null) {
                backlog.run(node.place, nodes.subList(i, nodes.size()), areRead);
            }
        }
    }

    /** Makes operations as one, whose steps nobody else holds. */
    NDList together(Supplier<NDList> operations) {
        if (depth > 0) {
            return operations.get();
        }
        NDList results = null;
        depth++;
        try {
            NDList found = operations.get();
            closeAllBut(found);
            compute(urgent, false);
            results = found;
        } finally {
            depth--;
            if (results == null) {
                closeAllBut(List.of());
            }
            made.clear();
            urgent.clear();
        }
        keepWithinBounds();
        return results;
    }

    /** Adds an operation on arrays and numbers. The caller is inside {@link #together}. */
    HostArray add(NDManager manager, Node node, Object[] operands) {
        Limits.requireFit(node.shape, node.type);
        node.place = new Place(manager.getEngine().getEngineName(), node.gpu);
        List<Node> held = new ArrayList<>(operands.length);
        HostArray array;
        try {
            for (Object operand : operands) {
                held.add(
                        operand instanceof Number number
                                ? Node.scalar(number, held.get(0).type).hold()
                                : ((HostArray) operand).snapshot());
                Node last = held.get(held.size() - 1);
                if (last.backlog != this || !last.place.equals(node.place)) {
                    compute(List.of(last), false);
                    bytes += last.bytes();
                }
            }
            array = new HostArray(manager, node);
        } catch (RuntimeException e) {
            held.forEach(Node::release);
            throw e;
        }
        node.operands = held.toArray(Node.NONE);
        node.serial = serials++;
        node.backlog = this;
        bytes += node.bytes();
        waiting.add(node);
        made.add(array);
        if (!Deferrable.test(node)) {
            urgent.add(node);
        }
        return array;
    }

    private void closeAllBut(List<NDArray> results) {
        Set<NDArray> kept = results.size() == 1 ? null : new HashSet<>(results);
        for (HostArray array : made) {
            if (kept == null ? array != results.get(0) : !kept.contains(array)) {
                array.close();
            }
        }
    }

    private void keepWithinBounds() {
        if (waiting.size() < MOST_WAITING && bytes < MOST_BYTES) {
            return;
        }
        waiting.removeIf(node -> node.backlog == null);
        bytes = 0;
        for (Node node : waiting) {
            bytes += node.bytes();
            for (Node operand : node.operands) {
                bytes += operand.backlog == null ? operand.bytes() : 0;
            }
        }
        if (waiting.size() >= MOST_WAITING / 2 || bytes >= MOST_BYTES / 2) {
            List<Node> all = new ArrayList<>(waiting);
            waiting.clear();
            bytes = 0;
            compute(all, false);
        }
    }

    /** Computes those of the nodes that wait here for this place. Any thread may call it. */
    private synchronized void run(Place place, List<Node> nodes, boolean areRead) {
        Map<Node, Integer> holds = new IdentityHashMap<>(); // Ours, and those of what we compute.
        List<Node> wanted = new ArrayList<>();
        for (Node node : nodes) {
            if (node.backlog == this
                    && node.place.equals(place)
                    && !holds.containsKey(node)
                    && node.holdIfAlive()) {
                wanted.add(node);
                holds.put(node, 1);
            }
        }
        try {
            if (!wanted.isEmpty()) {
                run(place, wanted, holds, areRead);
            }
        } finally {
            wanted.forEach(Node::release);
        }
    }

    private void run(Place place, List<Node> wanted, Map<Node, Integer> holds, boolean areRead) {
        List<Node> computed = new ArrayList<>(wanted);
        Set<Node> leaves = new LinkedHashSet<>();
        for (int i = 0; i < computed.size(); i++) {
            for (Node operand : computed.get(i).operands) {
                if (operand.backlog == null) {
                    leaves.add(operand);
                } else if (holds.merge(operand, 1, Integer::sum) == 1) {
                    computed.add(operand);
                }
            }
        }
        computed.sort(Node.AS_RECORDED);
        Set<Node> read = areRead ? new HashSet<>(wanted) : Set.of();
        List<Node> results = new ArrayList<>();
        Computation computation = new Computation(place);
        for (Node node : computed) {
            int own = holds.get(node);
            if (node.holders() > own) {
                results.add(node);
                // Nothing has used it, so it was made to be read.
                boolean isLast = own == 1 && wanted.size() == 1 && node == wanted.get(0);
                computation.expect(
                        node, read.contains(node) || isLast && node.isSmall() && !place.isGpu());
            }
        }
        GraphWriter graph = new GraphWriter(null, leaves, computed, List.of(), false);
        computation.run(graph.list("outputs", results).request(null));
        for (Node node : computed) {
            for (Node operand : node.stopWaiting()) {
                operand.release();
            }
        }
    }
}
