package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Numbers;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.stream.IntStream;

/**
 * Finds which of a loss's {@link Numbers} follow the batch, by a {@link Trial} on the batch twice
 * over. That is done once for each form that the loss takes.
 */
final class Doubling {
    private static final int MOST_TRIALS = 16;

    private final Map<List<String>, Optional<Finding>> findings = new HashMap<>();
    private int trials;

    /**
     * What was found.
     *
     * @param reads whether the code has read values, so that a number may count items
     * @param values the numbers at the time
     * @param isSure false if a factor was another on each call, which hides what else it follows
     */
    record Finding(int[] powers, boolean reads, double[] values, boolean isSure) {
        /** A divisor that has looked constant may have been a count under its floor. */
        boolean isOutgrownBy(Numbers numbers) {
            double[] now = numbers.values();
            return reads
                    && IntStream.range(0, now.length)
                            .filter(numbers::dividesASum)
                            .anyMatch(i -> powers[i] == 0 && now[i] > values[i]);
        }
    }

    /** Returns an earlier finding, or null. */
    Finding known(Numbers numbers) {
        List<String> key = numbers.key();
        Finding found = findings.getOrDefault(key, Optional.empty()).orElse(null);
        if (found != null && trials < MOST_TRIALS && found.isOutgrownBy(numbers)) {
            findings.remove(key);
            return null;
        }
        return found;
    }

    /** Returns null if the code cannot run on other rows. */
    Finding find(Numbers numbers, Trial.Code code) {
        if (trials < MOST_TRIALS && !findings.containsKey(numbers.key())) {
            trials++;
            try {
                Finding found = compare(numbers, new Trial(code, numbers));
                findings.put(numbers.key(), Optional.of(found));
            } catch (Trial.Failure failure) {
                findings.put(numbers.key(), Optional.empty());
            }
        }
        return known(numbers);
    }

    private static Finding compare(Numbers numbers, Trial trial) throws Trial.Failure {
        int copies = 1;
        double[] fewer = numbers.values();
        double[] more = trial.numbersOn(2);
        if (trial.hasState()) { // Its numbers may have moved on since the real call.
            copies = 2;
            fewer = more;
            more = trial.numbersOn(4);
        }
        boolean areAlike = Arrays.equals(fewer, more);
        double[] moreAgain = areAlike ? more : trial.numbersOn(2 * copies);
        double[] fewerAgain = areAlike ? fewer : trial.numbersOn(copies);
        boolean isSure = true;
        int[] powers = new int[fewer.length];
        for (int i = 0; i < powers.length; i++) {
            double power = Math.log(more[i] / fewer[i]) / Math.log(2);
            if (Double.isNaN(fewer[i] + more[i])) {
                powers[i] = numbers.guess(i);
            } else if (differ(more[i], moreAgain[i]) || differ(fewer[i], fewerAgain[i])) {
                trial.requireNoTrend();
                isSure &= !numbers.scales(i);
            } else if (Math.abs(power) > 0.4) {
                powers[i] = (int) Math.signum(power);
            }
        }
        return new Finding(powers, numbers.followReads(), numbers.values(), isSure);
    }

    /** A number that a call has lacked differs from none. */
    private static boolean differ(double value, double again) {
        return Math.abs(value - again) > 1e-5 * Math.abs(value);
    }
}
