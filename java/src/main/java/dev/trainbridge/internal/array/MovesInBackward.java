package dev.trainbridge.internal.array;

import java.util.List;

/**
 * Batch statistics that move as on DJL's MXNet engine: only when a backward pass goes through their
 * layer, and so for several forward passes from the last to the first.
 */
public final class MovesInBackward {
    /** What such a layer has for its attribute "moves". */
    public static final String MARK = "in backward";

    private static final int RUNNING_MEAN = 3; // Among a layer's operands.

    private MovesInBackward() {}

    static boolean includes(Node node) {
        return MARK.equals(node.attributes.get("moves"));
    }

    /** Layers run as they were recorded. This momentum gives each the share of the other order. */
    static float momentumOf(Node layer, List<Node> moving) {
        float momentum = (Float) layer.attributes.get("momentum");
        HostArray mean = layer.operands[RUNNING_MEAN].variable;
        List<Node> passes =
                moving.stream()
                        .filter(node -> includes(node))
                        .filter(node -> node.operands[RUNNING_MEAN].variable == mean)
                        .sorted(Node.AS_RECORDED)
                        .toList();
        int earlier = passes.indexOf(layer);
        double ofThePast = Math.pow(momentum, passes.size());
        double before = ofThePast + (1 - Math.pow(momentum, earlier));
        double after = ofThePast + (1 - Math.pow(momentum, earlier + 1));
        return (float) (before / after);
    }
}
