package dev.trainbridge.internal.array;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.remote.RemoteArrays;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.Deque;
import java.util.HashSet;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.LongStream;

/** The results that a trainer's devices keep after a run: which they are, and how they are had. */
final class HeldResults {
    // A graph with more results than this keeps only those that the user is known to hold.
    // Backward could else reuse none of their memory, which made a CNN's step a fifth slower.
    private static final int MOST_KEPT_BYTES = 16 << 20;
    // These can be computed again if anyone asks, so Python may fuse them or reuse their memory.
    private static final Set<String> REPEATABLE =
            Set.of("add", "mul", "div", "neg", "relu", "matmul", "softmax", "log_softmax", "pick");

    private HeldResults() {}

    /**
     * Returns the results that the devices are to keep. A view of a leaf may not outlive the run.
     */
    static List<Node> choose(Recording recording, Set<Node> computed, Executor executor) {
        List<Node> all = new ArrayList<>();
        double bytes = 0;
        for (Node node : computed) {
            Node source = node;
            while (source.isView() && computed.contains(source)) {
                source = source.operands[0];
            }
            if (computed.contains(source) && !node.operation.equals("call")) {
                all.add(node);
                bytes += node.isView() ? 0 : node.bytes();
            }
        }
        boolean keepsFew = bytes > MOST_KEPT_BYTES || executor.copiesWhatItKeeps();
        Set<Node> needed = neededByKeptArrays(recording, computed);
        all.removeIf(
                node ->
                        (keepsFew || isRepeatable(node))
                                && !node.isRandom()
                                && !node.operation.equals("output")
                                && node.shape.size() > 1
                                && !needed.contains(node)
                                && !recording.kept.isHandedOut(node));
        all.sort(Node.AS_RECORDED);
        return all;
    }

    /** Brings to the host those of some nodes that only a trainer's devices have. */
    static void fetch(Collection<Node> nodes) {
        for (List<Node> ofARun : byRun(nodes, false)) {
            Node.Held run = ofARun.get(0).held;
            ofARun.forEach(node -> Limits.requireFit(node.shape, node.type));
            Iterator<Payload> values =
                    run.executor().fetch(run.run(), positionsOf(ofARun)).iterator();
            ofARun.forEach(node -> node.fill(values.next().buffer()));
        }
    }

    /** Has those of some nodes that a trainer's cards have put together on the first. */
    static void leaveOnCard(Collection<Node> nodes) {
        for (List<Node> ofARun : byRun(nodes, true)) {
            Executor executor = ofARun.get(0).held.executor();
            Python python = executor.python();
            long[] handles = ofARun.stream().mapToLong(node -> Resident.newHandle()).toArray();
            try {
                executor.leaveOnCard(ofARun.get(0).held.run(), positionsOf(ofARun), handles);
            } catch (EngineException e) {
                if (Bridge.wasUnanswered(e)) {
                    LongStream.of(handles).forEach(handle -> RemoteArrays.forget(python, handle));
                }
                throw e;
            }
            for (int i = 0; i < handles.length; i++) {
                Node node = ofARun.get(i);
                node.add(new Resident(node, python, executor.card(), handles[i]));
            }
            Resident.collectIfDue();
        }
    }

    /** Returns the computed nodes that kept arrays are, or are yet to be computed from. */
    private static Set<Node> neededByKeptArrays(Recording recording, Set<Node> computed) {
        Set<Node> reached = new HashSet<>();
        Deque<Node> next = new ArrayDeque<>(recording.kept.pendingNodes());
        while (!next.isEmpty()) {
            Node node = next.pop();
            if (reached.add(node)
                    && node.recording == recording
                    && !computed.contains(node)
                    && !node.hasValue()
                    && node.operands != null) {
                Collections.addAll(next, node.operands);
            }
        }
        return reached;
    }

    private static boolean isRepeatable(Node node) {
        for (Node operand : node.operands) {
            if (operand.isVariableOrItsView()) {
                return false;
            }
        }
        return node.isView() || REPEATABLE.contains(node.operation);
    }

    private static Collection<List<Node>> byRun(Collection<Node> nodes, boolean ofCards) {
        Map<Node.Held, List<Node>> byRun = new LinkedHashMap<>();
        for (Node node : nodes) {
            if (node.held != null
                    && !node.isResident()
                    && (ofCards ? node.held.executor().card() != null : !node.isOnHost())) {
                Node.Held run = new Node.Held(node.held.executor(), node.held.run(), -1);
                byRun.computeIfAbsent(run, key -> new ArrayList<>()).add(node);
            }
        }
        return byRun.values();
    }

    private static int[] positionsOf(List<Node> nodes) {
        return nodes.stream().mapToInt(node -> node.held.position()).toArray();
    }
}
