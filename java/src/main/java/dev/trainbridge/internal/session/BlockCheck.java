package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.JavaValues;
import dev.trainbridge.internal.array.Numbers;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * Finds by a {@link Trial} whether a block's Java code takes anything from its rows together. If it
 * does not, what it puts into the graph for some rows is among what it puts in for more.
 */
final class BlockCheck {
    private static final int FIRST_TRIALS = 4;
    private static final int MOST_REPEATS = 6;

    private final Map<List<?>, Verdict> verdicts = new HashMap<>();
    private Verdict last = Verdict.APART;
    private boolean hasState;
    private int untried; // Passes that were unlike any tried one.

    enum Verdict {
        APART,
        FOLLOWS_THE_ROWS,
        UNKNOWN
    }

    /** What one call has put into the graph. */
    private record Call(JavaValues values, Set<String> operations) {}

    boolean hasState() {
        return hasState;
    }

    /** Returns what needs no trial, or null. */
    Verdict known(Numbers numbers) {
        boolean isPlain = !numbers.hasJavaValues() && !numbers.followReads();
        return isPlain ? Verdict.APART : verdicts.get(keyOf(numbers));
    }

    /** A number that is another on each pass has the block tried on passes 8, 16, 32 and so on. */
    Verdict check(Numbers numbers, Trial.Code code) {
        Verdict known = known(numbers);
        if (known != null) {
            return known;
        }
        if (++untried <= FIRST_TRIALS || Integer.bitCount(untried) == 1) {
            Trial trial = new Trial(code, numbers);
            try {
                last = compare(numbers, trial);
            } catch (Trial.Failure failure) {
                last = Verdict.UNKNOWN;
            }
            hasState |= trial.hasState();
            verdicts.put(keyOf(numbers), last);
        }
        return last;
    }

    private static List<?> keyOf(Numbers numbers) {
        int values = Arrays.hashCode(numbers.values());
        return List.of(values, numbers.operations(), numbers.followReads());
    }

    private static Verdict compare(Numbers numbers, Trial trial) throws Trial.Failure {
        long rows = numbers.rows();
        Trial.Rows whole = new Trial.Rows(0, rows, rows == 1 ? 4 : 2);
        // Values show only in other rows, and a greatest one only in the half that lacks it.
        List<Trial.Rows> parts =
                numbers.followReads() && rows > 1
                        ? List.of(new Trial.Rows(0, rows / 2, 2), new Trial.Rows(rows / 2, rows, 2))
                        : List.of(new Trial.Rows(0, rows, whole.copies() / 2));
        Call all = call(trial, whole);
        for (Trial.Rows part : parts) {
            Call some = call(trial, part);
            JavaValues unlike = some.values.without(all.values);
            boolean branches = numbers.followReads() && !some.operations.equals(all.operations);
            if (unlike.isEmpty() && !branches) {
                continue;
            }
            // Only what recurs is not by chance.
            for (int i = 0; i < MOST_REPEATS && (branches || !unlike.isEmpty()); i++) {
                Call allAgain = call(trial, whole);
                Call someAgain = call(trial, part);
                unlike = unlike.within(someAgain.values.without(allAgain.values));
                branches &= allAgain.operations.equals(all.operations);
                branches &= someAgain.operations.equals(some.operations);
            }
            if (branches || !unlike.isEmpty()) {
                return Verdict.FOLLOWS_THE_ROWS;
            }
            trial.requireNoTrend();
            return Verdict.UNKNOWN;
        }
        return Verdict.APART;
    }

    /** The second of two calls also shows what the first has left for it. */
    private static Call call(Trial trial, Trial.Rows rows) throws Trial.Failure {
        return trial.run(
                rows, 2, () -> {}, tried -> new Call(JavaValues.of(tried), tried.operations()));
    }
}
