package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.types.Shape;
import java.util.function.IntPredicate;
import java.util.stream.IntStream;

/**
 * Where an operation puts an operand's axis of rows, as in Python's {@code rules.py}. Axes are
 * bits, since in a batch of one row several may be that axis.
 */
final class RowAxes {
    private RowAxes() {}

    /** Returns the result's axes on which the rows are still apart and in order. */
    static int carried(Node node, int operand, int axes, long rows) {
        Shape from = node.operands[operand].shape;
        int last = 1 << from.dimension() >> 1;
        int along = node.attributes.get("axis") instanceof Integer axis ? 1 << axis : 0;
        return switch (node.operation) {
            case "narrow", "flip", "cumsum", "softmax", "log_softmax", "argsort", "concat" ->
                    axes & ~along;
            case "gather" -> operand == 0 ? axes & ~along : axes;
            case "take" -> operand == 0 ? axes & ~along : along;
            case "pick", "argmax" -> operand == 0 ? without(axes, along) : axes;
            case "sum", "max", "min", "prod" ->
                    without(axes, IntStream.of(listed(node)).map(axis -> 1 << axis).sum());
            case "cross_entropy" -> 0;
            case "reshape" -> reshaped(from, axes, node.shape, rows);
            case "transpose" -> where(node.shape, axis -> has(axes, listed(node)[axis]));
            case "matmul" -> axes & ~(operand == 0 ? last : last >> 1);
            case "linear" -> operand == 0 ? axes & ~last : (axes & 1) << node.shape.dimension() - 1;
            case "inverse" -> axes & ~last & ~(last >> 1);
            case "convolution", "deconvolution", "pool", "batch_norm", "layer_norm" ->
                    operand == 0 ? axes & 1 : 0;
            case "lstm", "gru", "rnn_tanh", "rnn_relu" -> operand == 0 ? axes & 2 : (axes & 1) << 1;
            // Python audits its own blocks.
            case "call" -> axes & 1;
            case "output" -> fitting(node.shape, rows);
            default -> aligned(from, axes, node.shape);
        };
    }

    /** Returns the axes that are as long as the rows are many, or else a multiple of that. */
    static int fitting(Shape shape, long rows) {
        int exact = where(shape, axis -> shape.get(axis) == rows);
        return exact != 0 ? exact : where(shape, axis -> shape.get(axis) % rows == 0);
    }

    /** Returns the axis over which a reshape scatters an axis that it does not keep. */
    static int scattered(Shape from, int axes, Shape to) {
        long before = sizeBefore(from, Integer.numberOfTrailingZeros(axes));
        return Integer.lowestOneBit(where(to, axis -> sizeBefore(to, axis + 1) > before));
    }

    private static int reshaped(Shape from, int axes, Shape to, long rows) {
        int found = 0;
        for (int source = 0; source < from.dimension(); source++) {
            if (has(axes, source)) {
                long before = sizeBefore(from, source);
                long size = from.get(source);
                int fit = where(to, i -> sizeBefore(to, i) == before && to.get(i) % rows == 0);
                int alike = fit & where(to, axis -> to.get(axis) == size);
                found |= alike != 0 ? alike : fit;
            }
        }
        return found;
    }

    private static int aligned(Shape from, int axes, Shape to) {
        int added = to.dimension() - from.dimension();
        return where(
                to, i -> i >= added && has(axes, i - added) && from.get(i - added) == to.get(i));
    }

    private static int without(int axes, int dropped) {
        int kept = 0;
        for (int axis = 0; axes >> axis != 0; axis++) {
            if (has(axes & ~dropped, axis)) {
                kept |= 1 << axis - Integer.bitCount(dropped & (1 << axis) - 1);
            }
        }
        return kept;
    }

    private static int where(Shape shape, IntPredicate test) {
        int axes = 0;
        for (int axis = 0; axis < shape.dimension(); axis++) {
            axes |= test.test(axis) ? 1 << axis : 0;
        }
        return axes;
    }

    private static long sizeBefore(Shape shape, int axis) {
        return shape.slice(0, axis).size();
    }

    private static boolean has(int axes, int axis) {
        return (axes >> axis & 1) == 1;
    }

    private static int[] listed(Node node) {
        return (int[]) node.attributes.get("axes");
    }
}
