package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;

/**
 * A batch's part in a loss or a metric.
 *
 * @param weight what the sums are divided by: a number, an array, or null for a plain sum
 * @param floor to which a smaller sum of weights is raised
 * @param way null for padding, and for a score that is weighed alike on every batch
 */
public record Score(NDArray sum, Object weight, double floor, Way way) {
    /** How batches are weighed. Those of different ways have weights that cannot be added. */
    public enum Way {
        SUM,
        /** A mean over a count of items, such as the labels that are not padding. */
        ITEMS,
        MEAN,
        /** A mean by a guess at one of its numbers. A trial may yet show it to be a sum. */
        GUESSED_MEAN,
        OTHER,
        MIXED;

        /** Tells whether its weights are in rows. */
        public boolean isInRows() {
            return this != SUM && this != ITEMS;
        }

        public Way and(Way other) {
            Way sure = this == GUESSED_MEAN ? other : other == GUESSED_MEAN ? this : MIXED;
            return this == other ? this : sure == SUM || sure == MEAN ? sure : MIXED;
        }
    }

    public Score(NDArray sum, Object weight) {
        this(sum, weight, 0, null);
    }
}
