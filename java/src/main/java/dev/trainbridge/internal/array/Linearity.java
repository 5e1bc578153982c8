package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import java.util.List;

/**
 * A scalar of the current recording, as a constant times a node that is not such a product. How a
 * loss ends tells how its batches combine.
 */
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

    /** Returns the two parts, if it is one sum over another that takes no gradient, or null. */
    public Score asRatio() {
        if (!isRecorded(base)
                || !base.operation.equals("div")
                || base.operands[1].needsGradient
                || !isSum(base.operands[0])
                || !isSum(base.operands[1])) {
            return null;
        }
        return new Score(arrayOf(base.operands[0]).mul(factor), arrayOf(base.operands[1]));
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
            return Values.next(
                    Buffers.view(node.payload().buffer(), (int) node.bytes()), node.type);
        }
        return node.scalar;
    }

    private static boolean isSum(Node node) {
        if (!isRecorded(node)) {
            return false;
        }
        Node first = node.operands[0];
        return switch (node.operation) {
            case "cast", "reshape", "neg" -> isSum(first);
            case "add", "sub" -> isSum(first) && isSum(node.operands[1]);
            case "mul", "div" ->
                    numberIn(node.operands[1]) != null
                            && !(node.operands[1].scalar instanceof Count)
                            && isSum(first);
            default -> node.operation.equals("sum");
        };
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
