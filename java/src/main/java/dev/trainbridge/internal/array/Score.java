package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;

/**
 * A batch's part in a loss or a metric.
 *
 * @param weight what the sums are divided by: a number, an array, or null for a plain sum
 * @param floor to which a smaller sum of weights is raised
 */
public record Score(NDArray sum, Object weight, double floor) {
    public Score(NDArray sum, Object weight) {
        this(sum, weight, 0);
    }
}
