package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.JavaValues;
import dev.trainbridge.internal.array.Numbers;
import dev.trainbridge.internal.array.SizeReads;
import java.math.BigDecimal;
import java.math.MathContext;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/**
 * Judges the numbers of code that cannot be called again, such as a loop by hand, by what the code
 * has read before it used them, and by its earlier passes.
 */
final class UntriedNumbers {
    private static final int MOST_FORMS = 1024;
    private static final MathContext ROUND = new MathContext(3);

    private final Map<List<String>, Pass> passes = new HashMap<>();
    private final Map<List<String>, JavaValues> firstAfterReads = new HashMap<>();

    /** A value is NaN once it has changed without the rows, or they have without it. */
    private record Pass(long rows, double[] values, int[] powers) {}

    /** Returns the powers that the earlier passes of this form bear out, or null for the first. */
    int[] knownPowers(Numbers numbers) {
        List<String> form = numbers.places();
        Pass before = passes.get(form);
        if (before == null) {
            return null;
        }
        double more = (double) numbers.rows() / before.rows;
        double[] values = numbers.values();
        int[] powers = before.powers.clone();
        for (int i = 0; i < powers.length; i++) {
            double grown = values[i] / before.values[i];
            boolean isAsBefore = grown == 1 && more == 1;
            if (!isAsBefore && !numbers.isTried(i)) {
                int kept = powers[i] != 0 && powers[i] == guess(numbers, i) ? powers[i] : 0;
                int shown = isNear(grown, more) ? 1 : isNear(grown * more, 1) ? -1 : kept;
                powers[i] = more == 1 ? kept : shown;
            }
            values[i] = isAsBefore || powers[i] != 0 ? values[i] : Double.NaN;
        }
        passes.put(form, new Pass(numbers.rows(), values, powers));
        return powers;
    }

    /** Returns the powers of the numbers that equal the rows, and may well come of them. */
    static int[] likelyPowers(Numbers numbers) {
        // With no more than two rows, a 2 is as likely to halve a sum of squares.
        return IntStream.range(0, numbers.values().length)
                .map(
                        i ->
                                numbers.isLong(i) && !numbers.dividesByAWidth(i)
                                                || wasAskedFor(numbers, i)
                                                        && (numbers.rows() > 2 || numbers.isLong(i))
                                        ? guess(numbers, i)
                                        : 0)
                .toArray();
    }

    /** Returns the power of one that may come of the rows, though less is known of it. */
    static int possiblePower(Numbers numbers, int index) {
        return numbers.isInBlock(index) || wasAskedFor(numbers, index) ? guess(numbers, index) : 0;
    }

    void noteFirst(Numbers numbers, int[] powers) {
        if (passes.size() < MOST_FORMS) {
            passes.put(numbers.places(), new Pass(numbers.rows(), numbers.values(), powers));
        }
    }

    /** After a read of the rows, only round numbers that stay as they are pass for constants. */
    boolean mayComeOfReads(Numbers numbers, int[] powers) {
        if (!numbers.followReads()) {
            return false;
        }
        JavaValues later =
                JavaValues.afterReads(
                        numbers,
                        i -> powers[i] != 0 || numbers.isLong(i) && numbers.dividesByAWidth(i));
        List<String> form = numbers.places();
        JavaValues first = firstAfterReads.get(form);
        if (first != null) { // What is read may now equal a constant by chance.
            return !later.distinct().without(first).isEmpty();
        }
        boolean mayCome =
                IntStream.range(0, powers.length).anyMatch(numbers::wasRead)
                        || !later.stream().allMatch(value -> isRound(value) || isRound(1 / value));
        if (!mayCome && firstAfterReads.size() < MOST_FORMS) {
            firstAfterReads.put(form, later);
        }
        return mayCome;
    }

    private static int guess(Numbers numbers, int index) {
        return numbers.isTried(index) ? 0 : numbers.dividesBySize(index) ? 1 : numbers.guess(index);
    }

    private static boolean wasAskedFor(Numbers numbers, int index) {
        double value = Math.abs(numbers.values()[index]);
        return !numbers.isInBlock(index)
                && SizeReads.mayHaveGiven(Math.round(Math.max(value, 1 / value)), numbers.rows());
    }

    private static boolean isRound(double value) {
        return !Double.isFinite(value)
                || Math.abs(value) >= Float.MAX_VALUE
                || value == Math.rint(value)
                || isNear(value, new BigDecimal(value).round(ROUND).doubleValue());
    }

    private static boolean isNear(double value, double other) {
        return Math.abs(value - other) <= 3e-7 * Math.abs(other);
    }
}
