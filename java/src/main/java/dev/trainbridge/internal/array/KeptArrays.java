package dev.trainbridge.internal.array;

import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Set;

/**
 * The arrays of one recording that the user can be expected to hold, and whose values must
 * therefore outlive it. It guards them.
 */
final class KeptArrays {
    private final Recording recording;
    private final List<HostArray> kept = new ArrayList<>();
    private final List<HostArray> inner = new ArrayList<>(); // Made inside a block or a loss.
    private final List<HostArray> predictions = new ArrayList<>();
    private final Set<Node> handedOut = Collections.newSetFromMap(new IdentityHashMap<>());

    KeptArrays(Recording recording) {
        this.recording = recording;
    }

    void add(HostArray array) {
        kept.add(array);
    }

    /** Notes an array that is kept only if nothing uses it, or if it is a single number. */
    void addInner(HostArray array) {
        inner.add(array);
    }

    /** Notes an array that must be readable until the recording retires. */
    void handOut(HostArray array, Node node) {
        handedOut.add(node);
        predictions.add(array);
    }

    boolean isHandedOut(Node node) {
        return handedOut.contains(node);
    }

    void keepPredictions() {
        kept.addAll(predictions);
    }

    void keepSingleNumbers() {
        for (HostArray array : inner) {
            if (array.size() == 1) {
                kept.add(array);
            }
        }
    }

    void forgetInner() {
        inner.clear();
    }

    /** Returns the nodes of the arrays that are kept and open, and still need the recording. */
    List<Node> pendingNodes() {
        return pendingNodes(true);
    }

    /** What was made and never used can only have been meant for later. */
    List<Node> pendingNodes(boolean withUnused) {
        List<Node> found = new ArrayList<>();
        for (HostArray array : kept) {
            addIfPending(array.nodeIfOpen(), found);
        }
        for (HostArray array : withUnused ? inner : List.<HostArray>of()) {
            Node node = array.nodeIfOpen();
            if (node != null && !node.used) {
                addIfPending(node, found);
            }
        }
        return found;
    }

    void clear() {
        List.of(kept, inner, predictions, handedOut).forEach(Collection::clear);
    }

    private void addIfPending(Node node, List<Node> found) {
        if (node != null
                && node.recording == recording
                && !node.isOnHost()
                && !node.isResident()
                && (node.operands != null || node.held != null)
                && node.bytes() <= Integer.MAX_VALUE
                && !node.operation.equals("call")) {
            found.add(node);
        }
    }
}
