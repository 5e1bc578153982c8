package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** A loss that is a mean over a count of items, taken apart into its sum and that count. */
public final class Ratio {
    private final NDManager manager;
    private final DataType type;
    private final Node loss;
    private final Growth growth;
    private final Divisor divisor;

    /** Takes a loss of the form {@link Growth.Form#MEAN_OF_ITEMS}, or one plain mean. */
    public Ratio(NDArray loss, Growth growth) {
        manager = loss.getManager();
        type = loss.getDataType();
        this.loss = Recording.current().nodeOf(loss);
        this.growth = growth;
        Node elements = growth.divisor() == Divisor.ROWS ? growth.elements() : null;
        divisor = elements == null ? growth.divisor() : new Divisor(elements, elements, 0);
    }

    /** Returns what a row without padding adds to the count, or 1 if that cannot be seen. */
    public double itemsInARow(long rows) {
        if (growth.divisor() == Divisor.ROWS) {
            return knownCount() / rows;
        }
        Node mask = Divisor.peeled(divisor.mask() == null ? divisor.sum() : divisor.mask());
        while (Divisor.is(mask, "sum")) {
            mask = Divisor.peeled(mask.operands[0]);
        }
        return Math.max(1, (double) mask.shape.size() / rows);
    }

    public NDArray count() {
        return counted(divisor.items());
    }

    /** Returns the count if it is one of Java's numbers, and else NaN. */
    public double knownCount() {
        Number known = divisor.items().scalar;
        return known == null ? Double.NaN : known.doubleValue();
    }

    /** Returns what the loss raises a smaller count to. */
    public double floor() {
        return divisor.floor();
    }

    /** Returns the sum. Terms beside the mean, such as a penalty, are multiplied by a weight. */
    public NDArray sum(NDArray weight) {
        return undivided(loss, weight);
    }

    /** Leaves the division out where it can, since the count may be zero. */
    private NDArray undivided(Node node, NDArray weight) {
        if (growth.isFixed(node)) {
            return scalar(node).mul(weight);
        }
        if (Linearity.isRecorded(node) && node.operands[0].shape.size() == 1) {
            Node first = node.operands[0];
            Node last = node.operands[node.operands.length - 1];
            if (node.operation.equals("div") && growth.divisions.get(node) == growth.divisor()) {
                return counted(first);
            }
            boolean isScaling = growth.isFixed(last) && !growth.divisions.containsKey(node);
            NDArray found =
                    switch (node.operation) {
                        case "add" -> undivided(first, weight).add(undivided(last, weight));
                        case "sub" -> undivided(first, weight).sub(undivided(last, weight));
                        case "neg" -> undivided(first, weight).neg();
                        case "sum", "reshape", "cast", "copy" -> undivided(first, weight);
                        case "mul" -> isScaling ? undivided(first, weight).mul(scalar(last)) : null;
                        case "div" -> isScaling ? undivided(first, weight).div(scalar(last)) : null;
                        default -> null;
                    };
            if (found != null) {
                return found;
            }
        }
        return scalar(node).mul(counted(divisor.raised()));
    }

    private NDArray counted(Node node) {
        return divisor.times() == 1 ? scalar(node) : scalar(node).mul(divisor.times());
    }

    private NDArray scalar(Node node) {
        if (node.scalar != null) {
            // The devices read totals late, when an input's memory may have been used again.
            return manager.zeros(new Shape(), type).add(node.scalar.doubleValue());
        }
        NDArray array = node.variable != null ? node.variable : new HostArray(manager, node);
        return (node.shape.isScalar() ? array : array.reshape(new Shape())).toType(type, false);
    }
}
