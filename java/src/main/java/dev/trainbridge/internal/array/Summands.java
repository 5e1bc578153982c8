package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashSet;
import java.util.Set;

/** Some arrays of the current recording, and the sign with which a loss adds them up. */
public final class Summands {
    private final Set<Node> members = new HashSet<>();

    /** A node, and whether the loss rises or falls with it. */
    private record Part(Node node, double sign) {}

    public void add(NDArray array) {
        members.add(Recording.current().nodeOf(array));
    }

    /**
     * Tells whether a loss is known to add them, and nowhere to take them away. An array by which
     * one is multiplied at once, such as its labels, counts as positive.
     */
    public boolean areOnlyAddedTo(NDArray loss) {
        Set<Double> signs = new HashSet<>();
        Set<Part> seen = new HashSet<>();
        Deque<Part> next = new ArrayDeque<>();
        next.push(new Part(Recording.current().nodeOf(loss), 1));
        while (!next.isEmpty()) {
            Part part = next.pop();
            if (part.sign == 0 || !Linearity.isRecorded(part.node) || !seen.add(part)) {
                continue;
            }
            Node[] operands = part.node.operands;
            if (part.node.operation.equals("mul") && members.contains(operands[0])) {
                signs.add(part.sign);
            } else {
                for (int i = 0; i < operands.length; i++) {
                    next.push(new Part(operands[i], part.sign * signOf(part.node, i)));
                }
            }
        }
        return signs.equals(Set.of(1.0));
    }

    /** Returns how a node changes with an operand, or 0 if that depends on values. */
    private static double signOf(Node node, int operand) {
        return switch (node.operation) {
            case "add", "sum", "concat", "reshape", "broadcast", "cast", "copy" -> 1;
            case "neg" -> -1;
            case "sub" -> operand == 0 ? 1 : -1;
            case "mul" -> signOfNumber(node.operands[1 - operand]);
            case "div" -> operand == 0 ? signOfNumber(node.operands[1]) : 0;
            default -> 0;
        };
    }

    private static double signOfNumber(Node node) {
        Number number = Linearity.numberIn(node);
        return number == null ? 0 : Math.signum(number.doubleValue());
    }
}
