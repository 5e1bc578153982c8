package dev.trainbridge.internal.array;

import java.util.ArrayList;
import java.util.Collection;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** Makes a {@link Graph} of nodes. Scalars and arrays are numbered, and travel beside it. */
final class GraphWriter {
    private static final int[] NO_OPERANDS = {};

    private final List<Graph.Line> lines = new ArrayList<>();
    private final Map<String, List<Integer>> lists = new LinkedHashMap<>();
    private final List<Node> nodes = new ArrayList<>();
    private final Map<Node, Integer> positions = new IdentityHashMap<>();
    private final List<Number> scalars = new ArrayList<>();
    private final List<Node> arrays = new ArrayList<>();
    private final List<Node> snapshots = new ArrayList<>();
    private final List<Node> moved = new ArrayList<>();

    /**
     * Writes the leaves, and then the operations in the order in which they were recorded.
     *
     * @param executor whose weights are parameters, or null
     * @param moving the nodes that are to move their batch statistics
     * @param training whether this is a batch of the executor's, in which alone its own may move
     */
    GraphWriter(
            Executor executor,
            Collection<Node> leaves,
            Collection<Node> operations,
            List<Node> moving,
            boolean training) {
        Set<Node> statistics = new HashSet<>();
        moving.forEach(
                node ->
                        Stream.of(node.operands)
                                .filter(Flush::isStatistic)
                                .forEach(statistics::add));
        List<Node> ordered = new ArrayList<>(operations);
        ordered.sort(Node.AS_RECORDED);
        Map<Node, Node> tickets = new LinkedHashMap<>();
        for (Node node : ordered) {
            if (node.call != null) {
                boolean moves = moving.contains(node);
                tickets.computeIfAbsent(node, call -> call.call.ticket(training, moves));
            }
        }
        for (Node leaf : Stream.concat(leaves.stream(), tickets.values().stream()).toList()) {
            int index =
                    executor == null || leaf.variable == null
                            ? -1
                            : executor.indexOf(leaf.variable);
            boolean movesHere = statistics.contains(leaf) && (index < 0 || !training);
            if (leaf.scalar != null) {
                write(leaf, Node.SCALAR, NO_OPERANDS, Map.of("index", scalars.size()));
                scalars.add(
                        leaf.type.isFloating() ? (Number) leaf.scalar.doubleValue() : leaf.scalar);
            } else if (index >= 0 && !movesHere) {
                boolean isFixed = training && !leaf.needsGradient && leaf.variable.hasGradient();
                write(leaf, "parameter", NO_OPERANDS, Map.of("index", index, "fixed", isFixed));
            } else {
                write(leaf, Node.DATA, NO_OPERANDS, Map.of("index", arrays.size()));
                arrays.add(leaf.variable == null ? leaf : snapshotOf(leaf.variable));
                if (movesHere) {
                    moved.add(leaf);
                }
            }
        }
        for (Node node : ordered) {
            boolean moves = node.attributes.containsKey("moves");
            writeOperation(
                    node,
                    moves ? withSpares(node, moving, executor) : node.attributes,
                    tickets.get(node));
        }
    }

    /** Adds a named list of nodes, any of which may be null. An empty one is left out. */
    GraphWriter list(String name, List<Node> members) {
        if (!members.isEmpty()) {
            List<Integer> listed = new ArrayList<>(members.size());
            for (Node member : members) {
                listed.add(positions.get(member));
            }
            lists.put(name, listed);
        }
        return this;
    }

    List<Node> nodes() {
        return nodes;
    }

    /** Returns the statistics that are sent as arrays, and whose new values must come back. */
    List<Node> moved() {
        return moved;
    }

    int positionOf(Node node) {
        return positions.get(node);
    }

    Executor.Request request(Goal goal) {
        return new Executor.Request(new Graph(lines, lists), scalars, arrays, goal);
    }

    /** Lets go of the variables' values, once the graph has run. */
    void releaseVariables() {
        snapshots.forEach(Node::release);
    }

    private Node snapshotOf(HostArray variable) {
        snapshots.add(variable.snapshot());
        return snapshots.get(snapshots.size() - 1);
    }

    /**
     * A node that must leave its statistics alone is given spare copies of them. One of another
     * trainer's says whether that one synchronises.
     */
    private static Map<String, ?> withSpares(Node node, List<Node> moving, Executor executor) {
        Map<String, Object> attributes = new TreeMap<>(node.attributes);
        attributes.remove("moves");
        attributes.remove("layers");
        for (Node operand : node.operands) {
            Keeper keeper = Flush.isStatistic(operand) ? operand.variable.keeper() : null;
            if (keeper != null && executor != null && executor.indexOf(operand.variable) < 0) {
                attributes.put("synchronised", keeper.synchronises());
            }
        }
        if (Boolean.TRUE.equals(node.attributes.get("training")) && !moving.contains(node)) {
            attributes.put(
                    "spares",
                    IntStream.range(0, node.operands.length)
                            .filter(i -> Flush.isStatistic(node.operands[i]))
                            .toArray());
        } else if (MovesInBackward.includes(node)) {
            attributes.put("momentum", MovesInBackward.momentumOf(node, moving));
        }
        return attributes;
    }

    /** A call's ticket, unless it is null, is its last operand. */
    private void writeOperation(Node node, Map<String, ?> attributes, Node ticket) {
        int[] operands = new int[node.operands.length + (ticket == null ? 0 : 1)];
        for (int i = 0; i < operands.length; i++) {
            operands[i] = positionOf(i < node.operands.length ? node.operands[i] : ticket);
        }
        if (ticket == null) {
            write(node, node.operation, operands, attributes);
            return;
        }
        Map<String, Object> withRun = new TreeMap<>(attributes);
        withRun.put("run", node.ran ? "again" : "first");
        write(node, node.operation, operands, withRun);
    }

    private void write(Node node, String operation, int[] operands, Map<String, ?> attributes) {
        lines.add(new Graph.Line(operation, operands, attributes, node.shape, node.type));
        positions.put(node, nodes.size());
        nodes.add(node);
    }
}
