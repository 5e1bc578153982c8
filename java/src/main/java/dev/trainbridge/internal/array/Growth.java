package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import java.util.IdentityHashMap;
import java.util.Map;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** What a recorded loss says of how it would grow with more rows. */
public final class Growth {
    private final Recording recording = Recording.current();
    private final long rows;
    private final Map<Node, Double> masses = new IdentityHashMap<>();
    private final Map<Node, Boolean> reducing = new IdentityHashMap<>();
    private final double mass;
    private boolean sums;
    private boolean hasNoRowsLeft; // In some term, such as a mean or the root of a sum.
    private boolean isPlain = true;
    private boolean dividesByRows;
    private double leastFactor = 1;

    /** Reads a scalar of the current recording, down to the predictions. */
    public Growth(NDArray loss, long rows) {
        this.rows = rows;
        mass = massOf(recording.nodeOf(loss));
    }

    /** Tells whether it may be a sum over rows. Only its code knows if a number follows them. */
    public boolean mayBeSum() {
        return sums && !hasNoRowsLeft;
    }

    public boolean isSurelySum() {
        return mayBeSum() && isPlain && mass % rows == 0;
    }

    /** Tells whether none of its numbers looks like one over the rows. */
    public boolean looksLikeSum() {
        return mayBeSum() && !dividesByRows && leastFactor * rows > 1;
    }

    /** Compares it with the same loss on twice the rows. */
    public boolean doublesIn(Growth doubled) {
        return Math.abs(doubled.mass / mass - 2) < 1e-4;
    }

    /** Returns what an element would be if all that is not linear gave 1, whatever the signs. */
    private double massOf(Node node) {
        Double known = masses.get(node);
        if (known == null) {
            known = isOwn(node) ? massOfOperation(node) : massOfLeaf(node);
            masses.put(node, known);
        }
        return known;
    }

    private double massOfOperation(Node node) {
        Node first = node.operands[0];
        switch (node.operation) {
            case "cast", "reshape", "transpose", "neg", "copy", "detach", "broadcast":
                return massOf(first);
            case "add", "sub":
                return massOf(first) + massOf(node.operands[1]);
            case "mul", "div":
                return massOf(first) * factorOf(node);
            case "sum":
                sums = true;
                return massOf(first) * first.shape.size() / node.shape.size();
            case "cross_entropy":
                sums = true;
                return node.operands[1].shape.size();
            default:
                hasNoRowsLeft |= reducesRows(node);
                return 1;
        }
    }

    private double massOfLeaf(Node node) {
        Number value = Linearity.numberIn(node);
        if (value == null || node.scalar == null && rows == 1) {
            return 1;
        }
        isPlain &= value.doubleValue() == -1;
        return Math.abs(value.doubleValue());
    }

    private double factorOf(Node scaling) {
        Node by = scaling.operands[1];
        double factor = scaling.operation.equals("mul") ? massOf(by) : 1 / massOf(by);
        isPlain &= factor == 1;
        hasNoRowsLeft |= by.scalar instanceof Count && scaling.shape.size() == 1;
        double multiple = 1 / factor / rows;
        dividesByRows |= multiple > 0.5 && Math.abs(multiple - Math.rint(multiple)) < 1e-4;
        leastFactor = Math.min(leastFactor, factor);
        return factor;
    }

    private boolean reducesRows(Node node) {
        Boolean known = reducing.get(node);
        if (known == null) {
            known =
                    isOwn(node)
                            && (node.attributes.get("axes") instanceof int[] axes
                                            && !node.isView()
                                            && IntStream.of(axes).anyMatch(axis -> axis == 0)
                                    || Stream.of(node.operands).anyMatch(this::reducesRows));
            reducing.put(node, known);
        }
        return known;
    }

    private boolean isOwn(Node node) {
        return Linearity.isRecorded(node) && !recording.kept.isHandedOut(node);
    }
}
