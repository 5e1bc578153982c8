package dev.trainbridge.internal.array;

import java.util.ArrayList;
import java.util.List;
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

    /** Tells whether the code has read the values of an array, from which it may have counted. */
    public boolean followReads() {
        return !flow.recording.rows.reads().isEmpty();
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

    /** Tells whether a number could well have been worked out from the rows or their number. */
    public boolean mayBeOfTheRows(int index) {
        double value = Math.abs(valueOf(nodes.get(index)).doubleValue());
        double size = value < 1 ? 1 / value : value;
        return followReads()
                || size > 1 && (isMultiple(size) || isMultiple(size * size))
                || size > 1 && Math.abs(size - flow.rows) == 1
                || isLong(index);
    }

    /** Tells whether a number is applied once the rows have been reduced. */
    public boolean isAfterReduction(int index) {
        return flow.of(uses.get(index)).kind() == RowFlow.Kind.REDUCED;
    }

    /** Tells whether a number is one that was read from an array, or one over that. */
    public boolean wasRead(int index) {
        double value = valueOf(nodes.get(index)).doubleValue();
        for (Node read : flow.recording.rows.reads()) {
            if (read.shape.size() == 1 && read.isOnHost() && read.serial < uses.get(index).serial) {
                double was = Linearity.firstOf(read).doubleValue();
                if (was != 1 && was != 0 && (isNear(value, was) || isNear(value * was, 1))) {
                    return new RowFlow(read).dependsOnData();
                }
            }
        }
        return false;
    }

    /** Tells whether some divisor stands for a count that was read and found to be zero. */
    public boolean countNothing() {
        return IntStream.range(0, nodes.size()).anyMatch(this::countsNothing);
    }

    /** Tells that of one. It may have been given an epsilon, or been raised to 1. */
    public boolean countsNothing(int index) {
        double value = valueOf(nodes.get(index)).doubleValue();
        return dividesASum(index) && (value == 0 || (value == 1 || isTiny(value)) && hasReadZero());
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

    private boolean hasReadZero() {
        return flow.recording.rows.reads().stream()
                .filter(read -> read.shape.size() == 1 && read.isOnHost())
                .anyMatch(read -> Linearity.firstOf(read).doubleValue() == 0);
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
