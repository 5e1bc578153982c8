package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import java.util.List;

/** Tells whether an operation would give what a recorded one has given. */
final class Repeats {
    // A loss and its evaluators are the last of a batch's nodes.
    private static final int MOST_SEARCHED = 256;

    private Repeats() {}

    /** Returns the result of the same operation on the same values, or null if there was none. */
    static NDArray find(Recording earlier, NDManager manager, Node wanted, Object[] operands) {
        synchronized (earlier) {
            List<Node> nodes = earlier.nodes;
            for (int i = nodes.size() - 1; i >= Math.max(nodes.size() - MOST_SEARCHED, 0); i--) {
                Node node = nodes.get(i);
                if (node.recording == earlier && matches(node, wanted, operands)) {
                    HostArray array = new HostArray(manager, node);
                    earlier.kept.add(array);
                    return array;
                }
            }
            return null;
        }
    }

    /** The wanted node has no operands yet. They are given as arrays and numbers. */
    private static boolean matches(Node recorded, Node wanted, Object[] operands) {
        if (!recorded.operation.equals(wanted.operation)
                || recorded.operands == null
                || recorded.operands.length != operands.length
                || recorded.stale
                || recorded.isRandom()
                || recorded.type != wanted.type
                || !recorded.shape.equals(wanted.shape)
                || !Graph.areSame(recorded.attributes, wanted.attributes)) {
            return false;
        }
        for (int i = 0; i < operands.length; i++) {
            if (!same(recorded.operands[i], operands[i])) {
                return false;
            }
        }
        return true;
    }

    private static boolean same(Node recorded, Object operand) {
        if (operand instanceof Number number) {
            return recorded.scalar != null
                    && recorded.scalar.longValue() == number.longValue()
                    && Double.compare(recorded.scalar.doubleValue(), number.doubleValue()) == 0;
        }
        HostArray array = (HostArray) operand;
        if (array.isVariable()) {
            return false;
        }
        Node node = array.node();
        return node == recorded || hasSameData(recorded, node);
    }

    /** Labels are often converted, and constants made, anew on the host. */
    private static boolean hasSameData(Node ours, Node theirs) {
        if (!ours.isOnHost()
                || !theirs.isOnHost()
                || ours.recording != null
                || theirs.recording != null
                || ours.type != theirs.type
                || !ours.shape.equals(theirs.shape)) {
            return false;
        }
        int bytes = (int) ours.bytes();
        return ours.payload()
                .buffer()
                .slice(0, bytes)
                .equals(theirs.payload().buffer().slice(0, bytes));
    }
}
