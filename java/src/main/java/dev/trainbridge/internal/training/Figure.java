package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.Score.Way;
import dev.trainbridge.internal.remote.Total;
import java.util.List;

/**
 * What an evaluator has come to so far. Batches that are weighed in one way add up. Once they
 * differ, each step or validated batch counts by its rows.
 *
 * @param step the latest step, whose batches may come one at a time
 * @param earlier the values of those before it, by rows
 */
public record Figure(Part all, Part step, Total earlier) {
    /** The figure of no rows. */
    public static final Figure NONE = of(Total.NONE);

    /**
     * Some batches.
     *
     * @param summed the sum of their values, if they are sums or guessed means
     */
    record Part(Way way, Total total, double floor, long rows, double summed) {
        static Part of(Way way, Total total, double floor, long rows, int batches) {
            double summed = way == Way.SUM ? total.sum() : total.value() * batches;
            return new Part(way, total, floor, rows, summed);
        }

        /** A zero with no weight stands for padding, whatever the others are. */
        boolean isPadding() {
            return total.sum() == 0 && !(total.weight() > 0);
        }

        Part plus(Part later) {
            Way both = isPadding() ? later.way : later.isPadding() ? way : way.and(later.way);
            return new Part(
                    both,
                    total.plus(later.total, 1),
                    Math.max(floor, later.floor),
                    rows + later.rows,
                    (isPadding() ? 0 : summed) + (later.isPadding() ? 0 : later.summed));
        }

        /** Returns a total whose value is theirs. */
        Total result() {
            return way == Way.SUM
                    ? new Total(summed, Double.NaN)
                    : new Total(total.sum(), Math.max(total.weight(), floor));
        }

        Total byRows() {
            return new Total(isPadding() ? 0 : (double) result().value() * rows, rows);
        }
    }

    /** Returns one that has only a result. */
    public static Figure of(Total total) {
        Way way = Double.isNaN(total.weight()) ? Way.SUM : Way.MEAN;
        Part part = Part.of(way, total, 0, 0, 1);
        return new Figure(part, part, Total.NONE);
    }

    /** Reads what {@link #plain} has given, or a result alone. */
    public static Figure of(List<?> plain) {
        if (plain.size() == 2) {
            return of(totalAt(plain, 0));
        }
        Way way = Way.valueOf((String) plain.get(2));
        double floor = (Double) plain.get(5);
        Part all = new Part(way, totalAt(plain, 3), floor, 0, (Double) plain.get(6));
        return new Figure(all, NONE.step, totalAt(plain, 7));
    }

    /** Returns it for a checkpoint, with its result first. */
    public List<?> plain() {
        return List.of(
                result().sum(),
                result().weight(),
                all.way.name(),
                all.total.sum(),
                all.total.weight(),
                all.floor,
                all.summed,
                byRows().sum(),
                byRows().weight());
    }

    /** Returns the mean, which is NaN for no rows, or the total of a sum. */
    public float value() {
        return result().value();
    }

    Figure plus(Part part, boolean continuesTheStep) {
        Part longer = step.plus(part);
        return continuesTheStep && longer.way != Way.MIXED
                ? new Figure(all.plus(part), longer, earlier)
                : new Figure(all.plus(part), part, byRows());
    }

    private Total result() {
        return all.way == Way.MIXED ? byRows() : all.result();
    }

    private Total byRows() {
        return earlier.plus(step.byRows(), 1);
    }

    private static Total totalAt(List<?> plain, int index) {
        return new Total((Double) plain.get(index), (Double) plain.get(index + 1));
    }
}
