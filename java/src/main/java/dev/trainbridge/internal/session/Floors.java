package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Numbers;
import dev.trainbridge.internal.array.Recording;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.IntToLongFunction;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;

/**
 * Finds the counts behind a loss's divisors, where Java's own arithmetic has raised them, as in
 * {@code Math.max(mask.sum().getFloat(), 10)}. A {@link Trial} answers each read of a sum with a
 * number above any floor, and sees which divisors follow it.
 */
final class Floors {
    private static final int MOST_FORMS = 16;

    private final Map<List<String>, Map<Integer, Source>> sources = new HashMap<>();

    /** A divisor is a factor times one of the sums that were read, which count from the last. */
    private record Source(int fromLast, double factor) {}

    /** The sums that a call has read, and its divisors. */
    private record Answer(int reads, double[] divisors) {}

    /** Tells the numbers their true counts. Returns whether any is under its floor. */
    boolean uncover(Numbers numbers, Trial.Code code) {
        double[] counts = numbers.countsRead();
        double[] divisors = counts.length == 0 ? counts : numbers.asDivisors(numbers.values());
        double highest =
                DoubleStream.of(divisors)
                        .filter(by -> DoubleStream.of(counts).anyMatch(n -> n >= 0 && n < by))
                        .max()
                        .orElse(0);
        if (highest == 0) {
            return false;
        }
        if (sources.size() < MOST_FORMS) {
            long above = 2 * (long) Math.ceil(highest);
            sources.computeIfAbsent(numbers.key(), key -> find(numbers, code, above));
        }
        boolean found = false;
        for (var each : sources.getOrDefault(numbers.key(), Map.of()).entrySet()) {
            int read = counts.length - 1 - each.getValue().fromLast;
            double count = read < 0 ? Double.NaN : counts[read] * each.getValue().factor;
            if (count < divisors[each.getKey()] * (1 - 1e-5)) {
                numbers.noteRaised(each.getKey(), count);
                found = true;
            }
        }
        return found;
    }

    /** The second call's answers differ, so that a divisor's growth names its read. */
    private static Map<Integer, Source> find(Numbers numbers, Trial.Code code, long above) {
        Map<Integer, Source> found = new HashMap<>();
        Trial trial = new Trial(code, numbers);
        try {
            double[] alike = answer(trial, numbers, read -> above).divisors;
            double[] real = numbers.asDivisors(numbers.values());
            if (IntStream.range(0, real.length).noneMatch(i -> alike[i] > real[i])) {
                return found;
            }
            Answer apart = answer(trial, numbers, read -> above * (2 + read));
            for (int i = 0; i < alike.length; i++) {
                double read = apart.divisors[i] / alike[i] - 2;
                int whole = (int) Math.rint(read);
                if (Math.abs(read - whole) < 1e-5 && whole >= 0 && whole < apart.reads) {
                    found.put(i, new Source(apart.reads - 1 - whole, alike[i] / above));
                }
            }
            return found;
        } catch (Trial.Failure failure) {
            return found;
        }
    }

    private static Answer answer(Trial trial, Numbers numbers, IntToLongFunction counts)
            throws Trial.Failure {
        List<String> places = numbers.places();
        return trial.run(
                new Trial.Rows(0, numbers.rows(), 1),
                1,
                () -> Recording.current().pretendCounts(counts),
                tried ->
                        new Answer(
                                tried.countsRead().length,
                                numbers.asDivisors(tried.valuesAt(places))));
    }
}
