package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Deque;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/**
 * What a forward pass has computed, in two numbers that a later process can compare. Neither
 * depends on the arrays' values, or on operations that only rearrange them.
 *
 * @param layers of the operations and their wiring
 * @param numbers of those and of their settings, such as a factor, or 0 if Python code took part
 */
public record Fingerprint(long layers, long numbers) {
    private static final Set<String> OF_THE_PASS =
            Set.of("shape block sharded names outputs moves training unbiased_over".split(" "));

    /** Reads the pass that this thread is recording, from its outputs. */
    public static Fingerprint of(List<NDArray> outputs) {
        Map<Node, Fingerprint> known = new IdentityHashMap<>();
        Fingerprint all = new Fingerprint(1, 1);
        for (NDArray output : outputs) {
            all = all.with(of(HostArray.of(output).node(), known));
        }
        return all;
    }

    private static Fingerprint of(Node root, Map<Node, Fingerprint> known) {
        Deque<Node> next = new ArrayDeque<>(List.of(root));
        while (!next.isEmpty()) {
            Node node = next.peek();
            int waiting = next.size();
            for (Node operand : operandsOf(node)) {
                if (!known.containsKey(operand)) {
                    next.push(operand);
                }
            }
            if (next.size() == waiting) {
                known.put(next.pop(), combined(node, known));
            }
        }
        return known.get(root);
    }

    private static Node[] operandsOf(Node node) {
        return node.recording == Recording.current() ? node.operands : Node.NONE;
    }

    private static Fingerprint combined(Node node, Map<Node, Fingerprint> known) {
        Node[] operands = operandsOf(node);
        if (operands.length == 0) {
            long kind = node.variable == null ? 1 : mixed(2, node.shape.toString().hashCode());
            return new Fingerprint(kind, mixed(kind, Objects.hashCode(node.scalar)));
        }
        if (node.isView() || node.operation.equals("copy") || node.operation.equals("cast")) {
            return known.get(operands[0]);
        }
        long kind = node.operation.hashCode();
        Fingerprint own =
                new Fingerprint(
                        mixed(kind, hash(node.attributes, false)),
                        node.operation.equals("call")
                                ? 0
                                : mixed(kind, hash(node.attributes, true)));
        for (Node operand : operands) {
            own = own.with(known.get(operand));
        }
        return own;
    }

    private Fingerprint with(Fingerprint next) {
        boolean isKnown = numbers != 0 && next.numbers != 0;
        return new Fingerprint(
                mixed(layers, next.layers), isKnown ? mixed(numbers, next.numbers) : 0);
    }

    private static long hash(Object value, boolean withReals) {
        if (value instanceof Map<?, ?> map) {
            long sum = 0;
            for (Map.Entry<?, ?> entry : map.entrySet()) {
                if (!OF_THE_PASS.contains(entry.getKey())) {
                    sum += mixed(entry.getKey().hashCode(), hash(entry.getValue(), withReals));
                }
            }
            return sum;
        }
        boolean isReal = value instanceof Float || value instanceof Double;
        return isReal && !withReals ? 0 : Arrays.deepHashCode(new Object[] {value});
    }

    private static long mixed(long a, long b) {
        return Long.rotateLeft(a * 0x9E3779B97F4A7C15L, 31) + b * 0xC2B2AE3D27D4EB4FL;
    }
}
