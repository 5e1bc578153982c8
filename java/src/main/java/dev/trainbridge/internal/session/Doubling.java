package dev.trainbridge.internal.session;

import dev.trainbridge.internal.SavedState;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Numbers;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.RowFlow;
import dev.trainbridge.internal.array.ShapeInference;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayDeque;
import java.util.Collections;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;

/**
 * Finds which of some code's {@link Numbers} follow the batch, by recording it on the batch twice
 * over. That computes only what the code reads, and is done once for each form that it takes.
 */
public final class Doubling {
    private static final int MOST_TRIALS = 16;

    private final Supplier<SavedState> saving;
    private final Map<List<String>, Optional<Finding>> findings = new HashMap<>();
    private int trials;

    /**
     * What was found.
     *
     * @param reads whether the code has read values, so that a number may count items
     * @param values the numbers at the time
     */
    record Finding(int[] powers, boolean reads, double[] values) {
        /** A divisor that has looked constant may have been a count under its floor. */
        boolean isOutgrownBy(Numbers numbers) {
            double[] now = numbers.values();
            return reads
                    && IntStream.range(0, now.length)
                            .filter(numbers::dividesASum)
                            .anyMatch(i -> powers[i] == 0 && now[i] > values[i]);
        }
    }

    /** Takes what saves the code's state, which is put back after each call. */
    public Doubling(Supplier<SavedState> saving) {
        this.saving = saving;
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

    /** Returns null if the code cannot run on other rows. The axes are those of the rows. */
    Finding find(Numbers numbers, UnaryOperator<NDList> code, NDList arrays, int[] axes) {
        if (trials < MOST_TRIALS && !findings.containsKey(numbers.key())) {
            trials++;
            Trial trial = new Trial(code, arrays, axes, numbers.rows(), numbers.followReads());
            findings.put(numbers.key(), compare(numbers, trial));
        }
        return known(numbers);
    }

    private Optional<Finding> compare(Numbers numbers, Trial trial) {
        SavedState state = saving.get();
        List<String> places = numbers.places();
        try {
            int copies = 1;
            double[] fewer = numbers.values();
            double[] more = trial.numbersOn(2, places);
            if (state.restore()) { // Its numbers may have moved on since the real call.
                copies = 2;
                fewer = more;
                more = trial.numbersOn(4, places);
                state.restore();
            }
            double[] fewerAgain = null;
            double[] moreAgain = null;
            int[] powers = new int[fewer.length];
            for (int i = 0; i < powers.length; i++) {
                double power = Math.log(more[i] / fewer[i]) / Math.log(2);
                powers[i] = Math.abs(power) > 0.4 ? (int) Math.signum(power) : 0;
                boolean isMissing = Double.isNaN(fewer[i] + more[i]);
                if (powers[i] != 0) { // It may be random, or come of state that is not put back.
                    if (moreAgain == null) {
                        moreAgain = trial.numbersOn(2 * copies, places);
                        state.restore();
                        fewerAgain = trial.numbersOn(copies, places);
                    }
                    if (differ(more[i], moreAgain[i]) || differ(fewer[i], fewerAgain[i])) {
                        powers[i] = 0;
                    }
                }
                powers[i] = isMissing ? numbers.guess(i) : powers[i];
            }
            return Optional.of(new Finding(powers, trial.reads, numbers.values()));
        } catch (RuntimeException forTheseRowsOnly) {
            return Optional.empty();
        } finally {
            state.restore();
        }
    }

    /** A number that a call has lacked differs from none. */
    private static boolean differ(double value, double again) {
        return Math.abs(value - again) > 1e-5 * Math.abs(value);
    }

    /** Code and its arrays, whose values it is given only if it reads any. */
    private record Trial(
            UnaryOperator<NDList> code, NDList arrays, int[] axes, long rows, boolean reads) {
        /** Returns what each of the real call's numbers is now, or NaN if it is not used. */
        double[] numbersOn(int copies, List<String> real) {
            Recording recording = Recording.open(Recording.Purpose.TRYING, null);
            try (recording;
                    NDManager scratch = arrays.getManager().getEngine().newBaseManager()) {
                NDList more = new NDList();
                for (int i = 0; i < axes.length; i++) {
                    more.add(repeated(scratch, arrays.get(i), axes[i], copies));
                    more.get(i).setName(arrays.get(i).getName());
                }
                NDList results = code.apply(new NDList(more));
                return matched(real, new Numbers(new RowFlow(results, more, axes, copies * rows)));
            }
        }

        /** From the end, since a loop over rows has more numbers, and a block's are missing. */
        private static double[] matched(List<String> wanted, Numbers tried) {
            Map<String, Deque<Double>> byPlace = new HashMap<>();
            List<String> places = tried.places();
            double[] values = tried.values();
            for (int i = 0; i < values.length; i++) {
                byPlace.computeIfAbsent(places.get(i), place -> new ArrayDeque<>()).push(values[i]);
            }
            double[] found = new double[wanted.size()];
            for (int i = found.length - 1; i >= 0; i--) {
                Deque<Double> left = byPlace.get(wanted.get(i));
                found[i] = left == null || left.isEmpty() ? Double.NaN : left.pop();
            }
            return found;
        }

        private NDArray repeated(NDManager scratch, NDArray array, int axis, int copies) {
            Shape shape = array.getShape();
            if (!reads) {
                shape = axis < 0 ? shape : Shape.update(shape, axis, shape.get(axis) * copies);
                return ShapeInference.zeros(scratch, shape, array.getDataType());
            }
            NDArray copy =
                    axis < 0
                            ? array.duplicate()
                            : NDArrays.concat(new NDList(Collections.nCopies(copies, array)), axis);
            HostArray.of(copy).moveTo(scratch);
            return copy;
        }
    }
}
