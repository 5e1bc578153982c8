package dev.trainbridge.internal.array;

import java.util.ArrayList;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.function.Predicate;
import java.util.stream.Stream;

/** The nodes of one recording whose first axes are a batch's rows. It guards them. */
final class RowMarks {
    private final Recording recording;
    private final Set<Node> marked = Collections.newSetFromMap(new IdentityHashMap<>());
    private final Map<Node, Node> masks = new IdentityHashMap<>(); // By the positions they chose.

    RowMarks(Recording recording) {
        this.recording = recording;
    }

    void mark(Node node) {
        marked.add(node);
    }

    boolean contains(Node node) {
        return marked.contains(node);
    }

    boolean isEmpty() {
        return marked.isEmpty();
    }

    /** Returns the number of rows, which is 1 if there are none. */
    long count() {
        return marked.stream().mapToLong(node -> node.shape.head()).reduce(1, Math::max);
    }

    void noteSelection(Node positions, Node mask) {
        masks.put(positions, mask);
    }

    /** Returns the mask that has chosen these positions, or null. */
    Node maskOf(Node positions) {
        return masks.get(positions);
    }

    /** Marks the input of the executor's first layer, unless rows have been marked. */
    void find(Executor executor) {
        if (recording.isOpen() && marked.isEmpty()) {
            Predicate<Node> isWeight =
                    node -> node.viewed() != null && executor.indexOf(node.viewed()) >= 0;
            List<Node> layers = new ArrayList<>(recording.variables.readers);
            layers.removeIf(layer -> Stream.of(layer.operands).noneMatch(isWeight));
            Optional.ofNullable(BatchAxis.find(layers)).ifPresent(marked::add);
        }
    }

    /** Returns the nodes of a graph that devices may share out by their first axes. */
    List<Node> among(List<Node> graph, Set<Node> leaves) {
        long count = marked.isEmpty() ? -1 : count();
        List<Node> found = new ArrayList<>();
        for (Node node : graph) {
            // What follows a read must be split as it will be in backward, for BatchNorm's sake.
            boolean wasRead =
                    node.recording == recording
                            && node.isOnHost()
                            && !node.isRandom()
                            && !node.shape.isScalar()
                            && node.shape.head() == count
                            && leaves.contains(node);
            if (wasRead || marked.contains(node)) {
                found.add(node);
            }
        }
        return found;
    }

    void clear() {
        marked.clear();
        masks.clear();
    }
}
