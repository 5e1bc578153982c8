package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import java.util.List;

/**
 * What a run is for, besides values.
 *
 * @param target the scalar to differentiate, or null
 * @param weight what {@link Kind#MEAN} divides the step's targets by: a number or an array. For
 *     {@link Kind#ADD}, null or what stands for the rank's rows
 * @param scores the parts of the evaluators' totals
 */
public record Goal(Kind kind, NDArray target, Object weight, List<Score> scores) {
    /** How a target's gradients join those that are pending. */
    public enum Kind {
        /** There is no target. */
        VALIDATE,
        /** The targets are summed, and divided by the sum of their weights. */
        MEAN,
        /** The targets of all batches and ranks are summed. */
        SUM,
        /** The gradients are added to the pending ones, and ranks are averaged by their rows. */
        ADD
    }

    /** Returns the goal of a backward pass that the user asks for. */
    public static Goal adding(NDArray target) {
        return new Goal(Kind.ADD, target, null, List.of());
    }
}
