package dev.trainbridge.internal.array;

import java.util.HashMap;
import java.util.Map;
import java.util.function.BiPredicate;
import java.util.function.IntPredicate;
import java.util.stream.DoubleStream;

/**
 * The values that Java code has put into a computation, as numbers or in arrays that it has made.
 *
 * @param byPlace in rising order and with their repeats, by the operation that takes them
 */
public record JavaValues(Map<String, double[]> byPlace) {
    private static final double[] NONE = {};

    /** Returns them all. */
    public static JavaValues of(Numbers numbers) {
        return collect(numbers.flow, (use, operand) -> true);
    }

    /**
     * Returns those that may come of what was read of all the rows together, or has no rows itself.
     * Numbers that are explained otherwise are left out, and so are masks and positions.
     */
    public static JavaValues afterReads(Numbers numbers, IntPredicate isExplained) {
        RowFlow flow = numbers.flow;
        int first = Integer.MAX_VALUE;
        int firstOfAll = Integer.MAX_VALUE;
        for (Map.Entry<Node, Integer> read : flow.recording.reads.positions.entrySet()) {
            Node node = read.getKey();
            boolean hasRows = !node.shape.isScalar() && node.shape.head() % flow.rows == 0;
            if (read.getValue() < firstOfAll
                    && (node.recording == null ? hasRows : new RowFlow(node).dependsOnData())) {
                first = Math.min(first, read.getValue());
                firstOfAll = hasRows ? firstOfAll : read.getValue();
            }
        }
        int[] from = {first, firstOfAll};
        return collect(
                flow,
                (use, operand) -> {
                    boolean hasRows = flow.of(operand).kind() != RowFlow.Kind.FIXED;
                    if (use.serial < from[hasRows ? 1 : 0] || use.isTried) {
                        return false;
                    }
                    int index = numbers.nodes.indexOf(operand);
                    return index >= 0
                            ? !isExplained.test(index)
                            : operand.scalar == null && !isMaskOrPositions(Values.of(operand));
                });
    }

    public boolean isEmpty() {
        return byPlace.isEmpty();
    }

    public DoubleStream stream() {
        return byPlace.values().stream().flatMapToDouble(DoubleStream::of);
    }

    /** Returns those that are left when each of the others has taken one like it away. */
    public JavaValues without(JavaValues others) {
        Map<String, double[]> left = new HashMap<>();
        byPlace.forEach((place, ours) -> left.put(place, without(ours, others.at(place))));
        left.values().removeIf(values -> values.length == 0);
        return new JavaValues(left);
    }

    public JavaValues distinct() {
        Map<String, double[]> once = new HashMap<>(byPlace);
        once.replaceAll((place, values) -> DoubleStream.of(values).distinct().toArray());
        return new JavaValues(once);
    }

    /** Returns those that the others have too. */
    public JavaValues within(JavaValues others) {
        return without(without(others));
    }

    private double[] at(String place) {
        return byPlace.getOrDefault(place, NONE);
    }

    private static double[] without(double[] ours, double[] theirs) {
        DoubleStream.Builder left = DoubleStream.builder();
        int next = 0;
        for (double value : ours) {
            while (next < theirs.length && theirs[next] < value && !areNear(theirs[next], value)) {
                next++;
            }
            if (next < theirs.length && areNear(theirs[next], value)) {
                next++;
            } else {
                left.add(value);
            }
        }
        return left.build().toArray();
    }

    private static boolean areNear(double a, double b) {
        return Double.compare(a, b) == 0 || Math.abs(a - b) < 1e-4 * Math.abs(b) || a == b;
    }

    private static JavaValues collect(RowFlow flow, BiPredicate<Node, Node> wanted) {
        Map<String, DoubleStream.Builder> found = new HashMap<>();
        for (Node use : flow.operations) {
            for (Node operand : use.operands) {
                if (isJavas(operand, flow) && wanted.test(use, operand)) {
                    found.putIfAbsent(use.operation, DoubleStream.builder());
                    DoubleStream.of(Values.of(operand)).forEach(found.get(use.operation));
                }
            }
        }
        Map<String, double[]> sorted = new HashMap<>();
        found.forEach((place, values) -> sorted.put(place, values.build().sorted().toArray()));
        return new JavaValues(sorted);
    }

    static boolean isJavas(Node node, RowFlow flow) {
        return node.scalar != null
                || node.isOnHost()
                        && flow.recording.reads.made.contains(node)
                        && !flow.given.containsKey(node);
    }

    private static boolean isMaskOrPositions(double[] values) {
        return Values.arePositions(values)
                || DoubleStream.of(values).allMatch(value -> value == 0 || value == 1);
    }
}
