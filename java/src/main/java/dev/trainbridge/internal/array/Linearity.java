package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import java.util.List;

/** A scalar of the current recording, as a constant times a node that is not such a product. */
public final class Linearity {
    private final NDManager manager;
    private Node base;
    private double factor = 1;

    /** Takes the constant factors off a scalar. */
    public Linearity(NDArray scalar) {
        manager = scalar.getManager();
        base = Recording.current().nodeOf(scalar);
        while (isRecorded(base)
                && base.shape.isScalar()
                && base.type.isFloating()
                && isScaling(base)) {
            factor *= factorOf(base);
            base = base.operands[0];
        }
    }

    /** Returns the scalar times a number, in one operation. */
    public NDArray times(double number) {
        NDArray array = arrayOf(base);
        return Math.abs(factor * number - 1) < 1e-12 ? array : array.mul(factor * number);
    }

    boolean isZero() {
        return factor == 0;
    }

    static boolean isRecorded(Node node) {
        return node.recording == Recording.current()
                && node.operands != null
                && node.operands.length > 0;
    }

    /** Returns the number that a node is known to be, or null. */
    static Number numberIn(Node node) {
        if (node.recording == null && node.scalar == null && node.shape.size() == 1) {
            Transfer.bringHome(List.of(node));
            return firstOf(node);
        }
        return node.scalar;
    }

    /** Returns the first element of a node that is on the host. */
    static Number firstOf(Node node) {
        return Values.next(Buffers.view(node.payload().buffer(), (int) node.bytes()), node.type);
    }

    private static boolean isScaling(Node node) {
        return node.operands[0].variable == null
                && switch (node.operation) {
                    case "mul", "div" -> node.operands[1].scalar != null;
                    default -> node.operation.equals("neg");
                };
    }

    private static double factorOf(Node scaling) {
        if (scaling.operation.equals("neg")) {
            return -1;
        }
        double value = scaling.operands[1].scalar.doubleValue();
        return scaling.operation.equals("mul") ? value : 1 / value;
    }

    private NDArray arrayOf(Node node) {
        return node.variable != null ? node.variable : new HostArray(manager, node);
    }
}
