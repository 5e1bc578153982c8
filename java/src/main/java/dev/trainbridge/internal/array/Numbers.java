package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.types.DataType;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/**
 * The numbers that Java code has put into a computation. The graph cannot tell a constant from one
 * that follows the batch, as {@code size(0)} does. A number's power says that: it is 1 if it grows
 * with the rows, -1 if it shrinks, and 0 for a constant.
 */
public final class Numbers {
    private static final double NEXT_TO_NOTHING = 1e-3;

    final RowFlow flow;
    final List<Node> uses = new ArrayList<>(); // The operation that takes each.
    final List<Node> nodes = new ArrayList<>();

    private final Map<Integer, Double> raised = new HashMap<>(); // The counts under floors.

    /** Lists them in the order of their use. */
    public Numbers(RowFlow flow) {
        this.flow = flow;
        for (Node use : flow.operations) {
            for (Node operand : use.operands) {
                if (valueOf(operand) != null) {
                    uses.add(use);
                    nodes.add(operand);
                }
            }
        }
    }

    /** Returns what the same code is known by again. A zero shows nothing of its power. */
    public List<String> key() {
        double[] values = values();
        return IntStream.range(0, values.length)
                .mapToObj(i -> uses.get(i).operation + (values[i] == 0 ? " 0" : ""))
                .toList();
    }

    /** Returns what each is found by in another call, whose branches or loops may differ. */
    public List<String> places() {
        return uses.stream().map(this::placeOf).toList();
    }

    public long rows() {
        return flow.rows;
    }

    public double[] values() {
        return nodes.stream().mapToDouble(node -> valueOf(node).doubleValue()).toArray();
    }

    /** Returns the values at another call's places, or NaN for one that it lacks. */
    public double[] valuesAt(List<String> wanted) {
        Map<String, Deque<Double>> byPlace = new HashMap<>();
        double[] values = values();
        for (int i = 0; i < values.length; i++) {
            String place = placeOf(uses.get(i));
            byPlace.computeIfAbsent(place, any -> new ArrayDeque<>()).push(values[i]);
        }
        double[] found = new double[wanted.size()];
        // From the end, since a loop over rows has more numbers, and a block's are missing.
        for (int i = found.length - 1; i >= 0; i--) {
            Deque<Double> left = byPlace.get(wanted.get(i));
            found[i] = left == null || left.isEmpty() ? Double.NaN : left.pop();
        }
        return found;
    }

    /** Returns what such values of them divide by, or NaN for one that scales nothing. */
    public double[] asDivisors(double[] values) {
        return IntStream.range(0, values.length).mapToDouble(i -> divisor(i, values[i])).toArray();
    }

    /** Returns the names of the operations, each once. */
    public Set<String> operations() {
        return flow.operations.stream().map(use -> use.operation).collect(Collectors.toSet());
    }

    /** Tells whether there is a number, or an array that the code has made. */
    public boolean hasJavaValues() {
        return !nodes.isEmpty() || !flow.recording.reads.made.isEmpty();
    }

    /** Returns the single sums that the code has read, in order. */
    public double[] countsRead() {
        Reads reads = flow.recording.reads;
        return reads.counts().stream().mapToDouble(reads::valueOf).toArray();
    }

    /** Is told that a divisor is the floor to which this count was raised. */
    public void noteRaised(int index, double count) {
        raised.put(index, count);
    }

    /** Notes that a trial has cleared them all. */
    public void markAsTried() {
        flow.operations.forEach(use -> use.isTried = true);
    }

    public boolean isTried(int index) {
        return uses.get(index).isTried;
    }

    public boolean isInBlock(int index) {
        return uses.get(index).isInBlock;
    }

    /** Tells whether the code has read the values of an array, from which it may have counted. */
    public boolean followReads() {
        return !flow.recording.reads.positions.isEmpty();
    }

    /** Returns the power that a number's value suggests. */
    public int guess(int index) {
        Number number = valueOf(nodes.get(index));
        double value = Math.abs(number.doubleValue());
        if (isLong(index) ? isASize(value) : value == flow.rows) {
            return 1;
        }
        return value < 1 && isNear(value * flow.rows, 1) ? -1 : 0;
    }

    /** Tells whether it has the type of a size, which a constant seldom has. */
    public boolean isLong(int index) {
        return valueOf(nodes.get(index)) instanceof Long;
    }

    /** Tells whether a number divides a sum over the rows. */
    public boolean dividesASum(int index) {
        Node use = uses.get(index);
        return use.operation.equals("div")
                && use.operands[1] == nodes.get(index)
                && isAfterReduction(index);
    }

    /** Tells whether a number of any type divides a sum by as much as a size would. */
    public boolean dividesBySize(int index) {
        return dividesASum(index) && isASize(valueOf(nodes.get(index)).doubleValue());
    }

    /** Tells whether a number divides each row by the length of one of the rows' other axes. */
    public boolean dividesByAWidth(int index) {
        long value = valueOf(nodes.get(index)).longValue();
        return uses.get(index).operation.equals("div")
                && !isAfterReduction(index)
                && flow.operations.stream()
                        .filter(node -> flow.of(node).axes() == 1)
                        .flatMapToLong(node -> LongStream.of(node.shape.getShape()).skip(1))
                        .anyMatch(width -> width == value);
    }

    /** Tells whether a number multiplies or divides. */
    public boolean scales(int index) {
        return List.of("mul", "div").contains(uses.get(index).operation);
    }

    /** Returns the indices of those that do. */
    public IntStream scaling() {
        return IntStream.range(0, nodes.size()).filter(this::scales);
    }

    /** Tells whether a number multiplies by enough to make a mean a sum, or half of one. */
    public boolean mayUndoAMean(int index) {
        double value = Math.abs(valueOf(nodes.get(index)).doubleValue());
        return uses.get(index).operation.equals("mul")
                && (isLong(index) || value != 1 && 2 * value >= flow.rows);
    }

    /** Tells whether a number is a size, was read, or is a multiple of half the rows. */
    public boolean looksCounted(int index) {
        double value = valueOf(nodes.get(index)).doubleValue();
        return isLong(index) || isMultiple(2 * value) || wasRead(index);
    }

    /** Tells whether a number is applied once the rows have been reduced. */
    public boolean isAfterReduction(int index) {
        return flow.of(uses.get(index)).kind() == RowFlow.Kind.REDUCED;
    }

    /** Tells whether a number is one that was read from an array, or one over that. */
    public boolean wasRead(int index) {
        double value = valueOf(nodes.get(index)).doubleValue();
        Reads reads = flow.recording.reads;
        for (Map.Entry<Node, Integer> read : reads.positions.entrySet()) {
            double was = reads.valueOf(read.getKey());
            if (read.getValue() <= uses.get(index).serial
                    && was != 1
                    && was != 0
                    && (isNear(value, was) || isNear(value * was, 1))) {
                return !isTried(index) && new RowFlow(read.getKey()).dependsOnData();
            }
        }
        return false;
    }

    /** Tells whether some divisor stands for a count that was read and found to be zero. */
    public boolean countNothing() {
        return IntStream.range(0, nodes.size()).anyMatch(this::countsNothing);
    }

    /** Returns the count that a number stands for, if it is that count's floor, and else null. */
    Divisor raisedCount(int index) {
        Double count = countsNothing(index) ? Double.valueOf(0) : raised.get(index);
        if (count == null) {
            return null;
        }
        DataType type = nodes.get(index).type;
        double floor = divisor(index, valueOf(nodes.get(index)).doubleValue());
        return new Divisor(Node.scalar(floor, type), Node.scalar(count, type), floor);
    }

    static boolean isTiny(double value) {
        return value >= 0 && value <= NEXT_TO_NOTHING;
    }

    /** Returns the number that a node is, or null. A mean's own divisor is none of the user's. */
    static Number valueOf(Node node) {
        if (Linearity.isRecorded(node) && node.operation.equals("cast")) {
            return valueOf(node.operands[0]);
        }
        Number number = node.shape.isScalar() ? Linearity.numberIn(node) : null;
        return number instanceof Count ? null : number;
    }

    private String placeOf(Node use) {
        Node array = use.operands[0];
        boolean isOnRows = flow.of(array).kind() == RowFlow.Kind.ON_AN_AXIS;
        return use.operation + (isOnRows && flow.isOperation(array) ? " " + array.operation : "");
    }

    private double divisor(int index, double value) {
        Node use = uses.get(index);
        boolean divides = use.operation.equals("div") && use.operands[1] == nodes.get(index);
        boolean multiplies = use.operation.equals("mul") && value != 0;
        return divides ? value : multiplies ? Math.abs(1 / value) : Double.NaN;
    }

    /** It may have been given an epsilon, or been raised to 1. */
    private boolean countsNothing(int index) {
        double value = valueOf(nodes.get(index)).doubleValue();
        return dividesASum(index) && (value == 0 || (value == 1 || isTiny(value)) && hasReadZero());
    }

    private boolean hasReadZero() {
        Reads reads = flow.recording.reads;
        return reads.positions.keySet().stream().anyMatch(read -> reads.valueOf(read) == 0);
    }

    /** Tells whether an array of rows has so many elements on its first few axes. */
    private boolean isASize(double value) {
        for (Node node : flow.operations) {
            for (int end = 1; flow.of(node).axes() == 1 && end <= node.shape.dimension(); end++) {
                if (node.shape.slice(0, end).size() == value) {
                    return true;
                }
            }
        }
        return value == flow.rows;
    }

    private boolean isMultiple(double value) {
        return isNear(value / flow.rows, Math.rint(value / flow.rows));
    }

    private static boolean isNear(double value, double other) {
        return Math.abs(value - other) <= 1e-4 * Math.abs(other);
    }
}
