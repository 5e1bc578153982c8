package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.MovesInBackward;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.Map;

/**
 * Normalising the channels on an axis, by a batch's statistics or by running ones.
 *
 * @param unbiased which kind of variance the running one follows
 */
public record BatchStatistics(int axis, float momentum, float epsilon, boolean unbiased) {
    /** When a training pass moves the running statistics. */
    public enum Moves {
        NEVER(false),
        IN_FORWARD(true),
        IN_BACKWARD(MovesInBackward.MARK);

        private final Object attribute;

        Moves(Object attribute) {
            this.attribute = attribute;
        }
    }

    /** The weights are gamma, beta, the mean and the variance. The last two may be moved. */
    public NDArray normalize(NDArray given, NDList weights, boolean training, Moves moves) {
        NDArray input = given.toType(weights.head().getDataType(), false);
        if (weights.stream().anyMatch(weight -> weight.size() != input.size(axis))) {
            throw new DataException(
                    "A BatchNorm of shape "
                            + weights.head().getShape()
                            + " on axis "
                            + axis
                            + " was given an input of shape "
                            + input.getShape()
                            + ". Their channels must agree.");
        }
        NDArray x = axis == 1 ? input : input.swapAxes(1, axis);
        Map<String, ?> settings =
                Map.of(
                        "momentum", momentum,
                        "epsilon", epsilon,
                        "unbiased_over", unbiased && training ? x.size() / x.size(1) : 0,
                        "training", training,
                        "moves", training ? moves.attribute : false);
        NDArray output =
                Dispatch.apply(
                        "batch_norm",
                        x.getShape(),
                        x.getDataType(),
                        settings,
                        new NDList(x).addAll(weights).toArray());
        return axis == 1 ? output : output.swapAxes(1, axis);
    }
}
