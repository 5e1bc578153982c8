package dev.trainbridge.internal.array;

import java.util.List;
import java.util.Objects;
import java.util.Set;

/**
 * Finds the batch in a pass that no trainer was told of, as when a loop calls the block itself.
 * Rows are split only where that is exact, so a wrong guess costs speed alone.
 */
final class BatchAxis {
    private static final Set<String> LAYERS =
            Set.of(
                    "linear",
                    "matmul",
                    "convolution",
                    "deconvolution",
                    "batch_norm",
                    "layer_norm",
                    "lstm",
                    "gru",
                    "rnn_tanh",
                    "rnn_relu",
                    "call",
                    "take");

    private BatchAxis() {}

    /** Returns the array whose first axis has the rows of the first of these layers, or null. */
    static Node find(List<Node> readers) {
        for (Node layer : readers) {
            if (LAYERS.contains(layer.operation)) {
                Node input = layer.operands[layer.operation.equals("take") ? 1 : 0];
                if (isData(input)) {
                    return sourceOf(input, layer.recording);
                }
            }
        }
        return null;
    }

    private static Node sourceOf(Node input, Recording recording) {
        Node node = input;
        while (node.recording == recording && node.operands.length > 0 && keepsRows(node)) {
            node = node.operands[0];
        }
        return node;
    }

    private static boolean keepsRows(Node node) {
        Node source = node.operands[0];
        if (!isData(source)
                || source.shape.head() < 2
                || Objects.equals(node.attributes.get("axis"), 0)) {
            return false;
        }
        return switch (node.operation) {
            case "transpose" -> true;
            case "reshape" -> node.shape.head() % source.shape.head() == 0;
            default -> node.shape.head() == source.shape.head();
        };
    }

    private static boolean isData(Node node) {
        return !node.shape.isScalar() && !node.isVariableOrItsView();
    }
}
