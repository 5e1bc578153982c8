package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.Map;

/** Normalising the channels on an axis, by a batch's statistics or by running ones. */
public record BatchStatistics(int axis, float momentum, float epsilon) {
    /** The weights are gamma, beta, the mean and the variance. The last two may be moved. */
    public NDArray normalize(NDArray given, NDList weights, boolean training, boolean moves) {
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
                        "momentum",
                        momentum,
                        "epsilon",
                        epsilon,
                        "training",
                        training,
                        "moves",
                        moves);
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
