package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import java.nio.ByteBuffer;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.IntToLongFunction;

/**
 * What Java code has read of one recording's arrays, and the arrays that it has made meanwhile. The
 * graph does not show how one comes of the other. The recording guards it.
 */
final class Reads {
    final Map<Node, Integer> positions = new LinkedHashMap<>(); // Among the recording's nodes.
    final Set<Node> made = new HashSet<>();
    IntToLongFunction pretence; // Unless null, it answers the reads of sums, by their order.

    private final Recording recording;

    Reads(Recording recording) {
        this.recording = recording;
    }

    /** Notes a read. Returns the bytes that are pretended for it, or null. */
    ByteBuffer note(HostArray array, boolean isOlder) {
        Node node = array.node();
        // Nobody marks the labels of a loop by hand.
        boolean mayBeLabels =
                recording.purpose == Recording.Purpose.COLLECTING
                        && isOlder
                        && node.recording == null
                        && !array.isVariable();
        if (node.recording == recording || recording.rows.contains(node) || mayBeLabels) {
            positions.putIfAbsent(node, recording.nodes.size());
        }
        if (pretence == null || !isCount(node)) {
            return null;
        }
        ByteBuffer bytes = ByteBuffer.allocate(Long.BYTES);
        Creation.fill(Buffers.view(bytes, array.byteCount()), node.type, i -> valueOf(node));
        return Buffers.view(bytes, array.byteCount());
    }

    /** Returns the single sums, any of which may be a count. */
    List<Node> counts() {
        return positions.keySet().stream().filter(Reads::isCount).toList();
    }

    /** Returns the single number that was read, or NaN if it is no longer known. */
    double valueOf(Node read) {
        if (pretence != null && isCount(read)) {
            return pretence.applyAsLong(counts().indexOf(read));
        }
        boolean isKnown = read.shape.size() == 1 && read.isOnHost();
        return isKnown ? Linearity.firstOf(read).doubleValue() : Double.NaN;
    }

    void clear() {
        positions.clear();
        made.clear();
    }

    private static boolean isCount(Node node) {
        return node.shape.size() == 1 && Divisor.is(Divisor.peeled(node), "sum");
    }
}
