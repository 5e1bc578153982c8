package dev.trainbridge.internal.session;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.SavedState;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Growth;
import dev.trainbridge.internal.array.Numbers;
import dev.trainbridge.internal.array.RowFlow;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** Refuses a pass in which a rank, with its own rows alone, cannot give one device's result. */
public final class RankCheck {
    private static final String OF_THE_ROWS =
            "the block uses a number that follows its rows, such as size(0) or a value that it has"
                    + " read of them, or branches on such a value";

    private final BlockCheck blocks = new BlockCheck();
    private final UntriedNumbers untried = new UntriedNumbers();
    private long mostRows;

    /** A block's call, with a function that makes it again, and what saves the block's state. */
    public record Call(
            NDList data,
            NDList outputs,
            UnaryOperator<NDList> again,
            Supplier<SavedState> saving) {
        long rows() {
            return Stream.of(data.getShapes())
                    .filter(shape -> !shape.isScalar())
                    .mapToLong(Shape::head)
                    .findFirst()
                    .orElse(1);
        }

        int[] axes() {
            return Stream.of(data.getShapes())
                    .mapToInt(shape -> !shape.isScalar() && shape.head() == rows() ? 0 : -1)
                    .toArray();
        }
    }

    /** Tells whether a trial has shown that the block keeps something, such as a counter. */
    public boolean blockHasState() {
        return blocks.hasState();
    }

    /** Checks the call of a block whose outputs the ranks will join. */
    public void requireRowsApart(Call call) {
        RowFlow flow = new RowFlow(call.outputs);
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
        if (!isClearedByTrial(numbers, call)) {
            int[] powers = untried.knownPowers(numbers);
            if (powers == null) {
                powers = UntriedNumbers.likelyPowers(numbers);
                untried.noteFirst(numbers, powers);
            }
            refuseIf(IntStream.of(powers).anyMatch(power -> power != 0), OF_THE_ROWS);
            requireNothingOfReads(numbers, powers);
        }
    }

    /** Checks a call in a loop by hand. What it leaves in doubt is judged with the loss. */
    public void tryInLoop(Call call) {
        RowFlow flow = new RowFlow(call.outputs, call.data, call.axes(), call.rows());
        Numbers numbers = new Numbers(flow);
        if (blocks.known(numbers) == BlockCheck.Verdict.APART
                || !isTooShort(flow)
                        && flow.mixer() == null
                        && !flow.reduces()
                        && isClearedByTrial(numbers, call)) {
            numbers.markAsTried();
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
    void requireMean(RowFlow flow, NDArray target) {
        if (isTooShort(flow)) {
            return;
        }
        Numbers numbers = new Numbers(flow);
        int[] powers = untried.knownPowers(numbers);
        if (powers == null) {
            powers = firstPowers(numbers, target);
            untried.noteFirst(numbers, powers);
        }
        Growth growth = new Growth(target, numbers, powers, false);
        Growth.Form form = growth.form();
        refuseIf(
                flow.mixer() != null
                        || growth.dividesAConstant()
                        || form != Growth.Form.MEAN_OF_ROWS && form != Growth.Form.CONSTANT,
                "a loop that is written by hand sees only its own rank's rows, and its loss is not"
                        + " known to be a mean over rows (write it with mean() and ask for size(0)"
                        + " or getSize() only after backward, or use EasyTrain, whose loss sees the"
                        + " rows of all the ranks)");
        requireNothingOfReads(numbers, powers);
    }

    static void refuseIf(boolean isInexact, String cause) {
        if (isInexact) {
            throw new EngineException(
                    "The ranks cannot give one device's result, because "
                            + cause
                            + ". Use one process, or pass split=\"always\" (optSplit or"
                            + " trainbridge.split) to have each rank see only its own rows, as DDP"
                            + " does.");
        }
    }

    private boolean isClearedByTrial(Numbers numbers, Call call) {
        Trial.Code code = new Trial.Code(call.again, call.data, call.axes(), call.saving);
        BlockCheck.Verdict verdict = blocks.check(numbers, code);
        refuseIf(verdict == BlockCheck.Verdict.FOLLOWS_THE_ROWS, OF_THE_ROWS);
        return verdict == BlockCheck.Verdict.APART;
    }

    private void requireNothingOfReads(Numbers numbers, int[] powers) {
        refuseIf(
                untried.mayComeOfReads(numbers, powers),
                "a number that is used after a value was read of the rows may come of that value,"
                        + " which is another on each rank (read values only after backward, or"
                        + " compute with them in a loss of EasyTrain's)");
    }

    /** A number that is less sure to be the rows is taken for them if that makes a sum a mean. */
    private static int[] firstPowers(Numbers numbers, NDArray target) {
        int[] powers = UntriedNumbers.likelyPowers(numbers);
        Growth growth = new Growth(target, numbers, powers, false);
        for (int i = 0; i < powers.length && growth.form() != Growth.Form.MEAN_OF_ROWS; i++) {
            int possible = UntriedNumbers.possiblePower(numbers, i);
            if (powers[i] == 0 && possible != 0 && growth.leavesASum(numbers, i)) {
                powers[i] = possible;
                growth = new Growth(target, numbers, powers, false);
            }
        }
        return powers;
    }

    /** One row does not show its axis, so longer batches speak for it. */
    private boolean isTooShort(RowFlow flow) {
        mostRows = Math.max(mostRows, flow.rows());
        return flow.rows() < Math.min(2, mostRows);
    }
}
