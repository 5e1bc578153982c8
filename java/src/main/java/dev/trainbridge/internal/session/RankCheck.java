package dev.trainbridge.internal.session;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Growth;
import dev.trainbridge.internal.array.Numbers;
import dev.trainbridge.internal.array.RowFlow;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;

/** Refuses a pass in which a rank, with its own rows alone, cannot give one device's result. */
public final class RankCheck {
    private static final int MOST_CONSTANTS = 1024;

    // By place and value. A short last batch may have as many rows as one of them.
    private final Set<List<Number>> constants = new HashSet<>();
    private long mostRows;

    /** Checks a block's outputs. The function runs the block again, if its numbers are in doubt. */
    public void requireRowsApart(
            NDList data, NDList outputs, Doubling doubling, UnaryOperator<NDList> block) {
        RowFlow flow = new RowFlow(outputs);
        if (isTooShort(flow)) {
            return;
        }
        RowFlow.markWhatIsKept();
        refuseIf(flow.mixer() != null, "the block mixes rows, by " + flow.mixer());
        refuseIf(
                flow.reduces(),
                "the block returns a sum or a mean over its rows (return a value for each row, and"
                        + " have the loss add them up)");
        refuseIf(flow.usesPositions(), "the block uses the positions of its rows");
        Numbers numbers = new Numbers(flow);
        double[] values = numbers.values();
        refuseIf(
                IntStream.range(0, values.length).anyMatch(numbers::wasRead),
                "the block uses a number that it has read from its rows");
        if (IntStream.range(0, values.length).anyMatch(numbers::mayBeOfTheRows)) {
            Doubling.Finding found = doubling.find(numbers, block, data, new int[data.size()]);
            int[] powers = found == null ? guesses(numbers) : found.powers();
            refuseIf(
                    IntStream.of(powers).anyMatch(power -> power != 0),
                    "the block uses a number that follows its rows, such as size(0)");
        }
    }

    /** Checks that a loss and the evaluators use only the arrays that all the ranks have joined. */
    public void requireOnly(NDList joined, Goal goal) {
        NDList scores = new NDList(goal.scores().stream().map(Score::sum).toList());
        if (goal.target() != null) {
            scores.add(goal.target());
        }
        refuseIf(
                new RowFlow(scores, joined, new int[joined.size()], 1).bypassesGiven(),
                "the loss or an evaluator uses an array that the block has left behind (return it"
                        + " from the block, with a value for each row)");
    }

    /** Checks the target of a loop by hand, whose gradients the ranks average by their rows. */
    void requireMean(NDArray target) {
        RowFlow flow = new RowFlow(List.of(target));
        if (isTooShort(flow)) {
            return;
        }
        Numbers numbers = new Numbers(flow);
        int[] guesses = guesses(numbers);
        // A constant may equal the rows by chance, so only a long is believed at once.
        int[] powers = new int[guesses.length];
        Arrays.setAll(
                powers, i -> numbers.isLong(i) && !numbers.dividesByAWidth(i) ? guesses[i] : 0);
        Growth growth = new Growth(target, numbers, powers, false);
        for (int i = 0; i < powers.length && growth.form() != Growth.Form.MEAN_OF_ROWS; i++) {
            if (powers[i] != guesses[i] && growth.leavesASum(numbers, i)) {
                powers[i] = guesses[i];
                growth = new Growth(target, numbers, powers, false);
            }
        }
        Growth.Form form = growth.form();
        refuseIf(
                flow.mixer() != null
                        || IntStream.range(0, powers.length).anyMatch(numbers::wasRead)
                        || growth.dividesAConstant()
                        || form != Growth.Form.MEAN_OF_ROWS && form != Growth.Form.CONSTANT,
                "a loop that is written by hand sees only its own rank's rows, and its loss is not"
                        + " known to be a mean over rows (write it with mean(), or use EasyTrain,"
                        + " whose loss sees the rows of all the ranks)");
    }

    /** Any but a long is taken for the rows only once they have been reduced. */
    private int[] guesses(Numbers numbers) {
        double[] values = numbers.values();
        int[] powers = new int[values.length];
        for (int i = 0; i < powers.length; i++) {
            int guess = numbers.dividesBySize(i) ? 1 : numbers.guess(i);
            List<Number> number = List.of(i, values[i]);
            if (guess == 0 && constants.size() < MOST_CONSTANTS) {
                constants.add(number);
            }
            // With no more than two rows so far, a 2 is as likely to halve a sum of squares.
            boolean isTelling = mostRows > 2 || values[i] > 2;
            boolean isLikely = numbers.isLong(i) || numbers.isAfterReduction(i) && isTelling;
            powers[i] = isLikely && !constants.contains(number) ? guess : 0;
        }
        return powers;
    }

    /** One row does not show its axis, so longer batches speak for it. */
    private boolean isTooShort(RowFlow flow) {
        mostRows = Math.max(mostRows, flow.rows());
        return flow.rows() < Math.min(2, mostRows);
    }

    private static void refuseIf(boolean isInexact, String cause) {
        if (isInexact) {
            throw new EngineException(
                    "The ranks cannot give one device's result, because "
                            + cause
                            + ". Use one process, or pass split=\"always\" (optSplit or"
                            + " trainbridge.split) to have each rank see only its own rows, as DDP"
                            + " does.");
        }
    }
}
