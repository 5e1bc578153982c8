package dev.trainbridge.internal.array;

import java.util.Set;
import java.util.stream.IntStream;

/**
 * The count by which a mean divides.
 *
 * @param raised what it divides by, which may be the count raised to a floor
 * @param items the count itself
 * @param times what both are multiplied by to give a count: the rows, if they are means
 * @param mask the one that chose the items of a plain mean, or null
 */
record Divisor(Node raised, Node items, double floor, long times, Node mask) {
    /** A number of rows, or of elements, by which batches count as their rows do. */
    static final Divisor ROWS = new Divisor(null, null, 0);

    private static final Set<String> KEEPING = Set.of("cast", "reshape", "copy", "detach");
    private static final double NO_CEILING = 1e6;

    Divisor(Node raised, Node items, double floor) {
        this(raised, items, floor, 1, null);
    }

    /** Takes any floor or epsilon off a single number. An epsilon counts, once for each batch. */
    static Divisor of(Node raised) {
        Node node = peeled(raised);
        if (is(node, "minimum") && numberAt(node, 1) >= NO_CEILING) {
            node = peeled(node.operands[0]);
        } else if (isBound(node, "gt") && numberAt(node, 1) >= NO_CEILING) {
            node = peeled(node.operands[2]);
        }
        if (is(node, "maximum") && numberAt(node, 1) >= 0) {
            return new Divisor(raised, node.operands[0], numberAt(node, 1));
        }
        if (is(node, "maximum") && numberAt(node, 0) >= 0) {
            return new Divisor(raised, node.operands[1], numberAt(node, 0));
        }
        if (isBound(node, "lt") && numberAt(node, 1) >= 0) {
            return new Divisor(raised, node.operands[2], numberAt(node, 1));
        }
        return new Divisor(raised, node, 0);
    }

    /** Returns the node that must be a sum over the rows. */
    Node sum() {
        Node node = peeled(items);
        return is(node, "add") && Numbers.isTiny(numberAt(node, 1)) ? node.operands[0] : node;
    }

    /** Tells whether the two are one count, though it may have been computed twice. */
    boolean isSameAs(Divisor other) {
        return areSame(raised, other.raised) && areSame(mask, other.mask);
    }

    static Node peeled(Node node) {
        boolean keeps = Linearity.isRecorded(node) && KEEPING.contains(node.operation);
        return keeps ? peeled(node.operands[0]) : node;
    }

    static boolean is(Node node, String operation) {
        return Linearity.isRecorded(node) && node.operation.equals(operation);
    }

    /** Tells whether a node is one side of a clip. */
    private static boolean isBound(Node node, String comparison) {
        return is(node, "where")
                && is(node.operands[0], comparison)
                && node.operands[0].operands[0] == node.operands[2]
                && numberAt(node.operands[0], 1) == numberAt(node, 1);
    }

    private static double numberAt(Node node, int operand) {
        Number number = Numbers.valueOf(node.operands[operand]);
        return number == null ? Double.NaN : number.doubleValue();
    }

    static boolean areSame(Node a, Node b) {
        if (a == b || a == null || b == null) {
            return a == b;
        }
        if (!Linearity.isRecorded(a) || !Linearity.isRecorded(b)) {
            Number ours = Linearity.numberIn(a);
            Number theirs = Linearity.numberIn(b);
            return ours != null && theirs != null && ours.doubleValue() == theirs.doubleValue();
        }
        return a.operation.equals(b.operation)
                && !a.isRandom()
                && a.operands.length == b.operands.length
                && Graph.areSame(a.attributes, b.attributes)
                && IntStream.range(0, a.operands.length)
                        .allMatch(i -> areSame(a.operands[i], b.operands[i]));
    }
}
