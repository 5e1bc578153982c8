package dev.trainbridge.internal.array;

import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Predicate;
import java.util.stream.Stream;

/** What one recording reads of variables, which must all run before they change. It guards this. */
final class VariableReads {
    final List<Node> readers = new ArrayList<>();
    final List<Node> unmoved = new ArrayList<>(); // They have yet to move batch statistics.

    private final Recording recording;
    private final Map<HostArray, Node> leaves = new IdentityHashMap<>();
    private final Map<HostArray, Node> snapshots = new IdentityHashMap<>(); // When predicting.
    private boolean weightsLearn = true;

    VariableReads(Recording recording) {
        this.recording = recording;
    }

    /** Returns the node that stands for a variable, in an operation that may move statistics. */
    Node nodeOf(HostArray variable, boolean mayMove) {
        boolean moves = mayMove && variable.role() == Role.STATISTIC;
        return recording.purpose == Recording.Purpose.PREDICTING && !moves
                ? snapshot(variable)
                : leaf(variable);
    }

    /** Tells whether all of them are snapshots, which no change can reach. */
    boolean areAllSnapshots() {
        return leaves.isEmpty();
    }

    void stopWeightsLearning() {
        weightsLearn = false;
    }

    /** Runs what reads some variables, and has later operations read them anew. */
    void letGoOf(Predicate<HostArray> changing) {
        snapshots.keySet().removeIf(changing);
        if (leaves.keySet().stream().noneMatch(changing)) {
            return;
        }
        Predicate<Node> changes =
                node ->
                        node.recording == recording
                                && node.viewed() != null
                                && changing.test(node.viewed());
        List<Node> affected =
                readers.stream()
                        .filter(reader -> !reader.stale)
                        .filter(reader -> Stream.of(reader.operands).anyMatch(changes))
                        .toList();
        List<Node> views = recording.kept.pendingNodes().stream().filter(changes).toList();
        if (!recording.hasFailed()) {
            new Flush(recording, null).runReaders(affected, views);
        }
        affected.forEach(reader -> reader.stale = true);
        recording.nodes.stream()
                .filter(node -> node.viewsVariable && changes.test(node))
                .forEach(view -> view.stale = true);
        leaves.keySet().removeIf(changing);
    }

    /** Has nothing read them again, since from here on they may change unannounced. */
    void end() {
        readers.forEach(reader -> reader.operands = null);
        for (Node node : recording.nodes) {
            if (node.recording == recording && node.viewsVariable) {
                node.operands = null;
            }
        }
    }

    void clear() {
        readers.clear();
        unmoved.clear();
        leaves.clear();
        snapshots.clear();
    }

    /** A trainer's weights are all taken at once, so that they are those of one step. */
    private Node snapshot(HostArray variable) {
        Keeper keeper = variable.keeper();
        if (keeper != null && !snapshots.containsKey(variable)) {
            synchronized (keeper) {
                for (HostArray weight : keeper.arrays()) {
                    if (!weight.isReleased()) {
                        snapshots.computeIfAbsent(weight, recording::holdValuesOf);
                    }
                }
            }
        }
        return snapshots.computeIfAbsent(variable, recording::holdValuesOf);
    }

    private Node leaf(HostArray array) {
        boolean foreign =
                recording.purpose == Recording.Purpose.TRAINING
                        && array.role() != Role.PLAIN
                        && recording.home.indexOf(array) < 0
                        && array.keeper() != null;
        boolean learns =
                recording.differentiates() && array.hasGradient() && weightsLearn && !foreign;
        Node node = leaves.get(array);
        if (node == null || node.needsGradient != learns) {
            node = new Node(Node.VARIABLE, Map.of(), array.getShape(), array.getDataType());
            node.variable = array;
            node.needsGradient = learns;
            if (learns && recording.purpose == Recording.Purpose.COLLECTING) {
                node.origin = new Node.Origin(array, array.variable.version());
            }
            leaves.put(array, recording.add(node));
        }
        return node;
    }
}
