package dev.trainbridge.internal.session;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.SavedState;
import dev.trainbridge.internal.array.Growth;
import dev.trainbridge.internal.array.Growth.Form;
import dev.trainbridge.internal.array.Linearity;
import dev.trainbridge.internal.array.Numbers;
import dev.trainbridge.internal.array.Ratio;
import dev.trainbridge.internal.array.RowFlow;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.List;
import java.util.function.BiFunction;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;

/**
 * Finds how a loss's batches combine, in a step and in an epoch. Sums add up, a mean counts by its
 * items, and anything else by its rows.
 */
public final class LossKind {
    private final BiFunction<NDList, NDList, NDArray> loss;
    private final Doubling doubling;
    private Form last; // Null before the first batch that has shown one.
    private boolean lastWasGuessed;
    private boolean lastCountedRows; // Its count was the number of its rows.
    private boolean isMixed; // It has had a count on some batches and none on others.
    private Form firstMean; // Plain or masked.
    private double itemsInARow; // In means of that form. NaN if plain ones have differed.
    private double itemsInAWeight; // 0 until a plain mean has met a masked one like it.
    private NDArray excess; // By which a floor has raised the step's count so far.

    /** What a batch is scored for. */
    public enum Turn {
        VALIDATION,
        /** It may stay the only one. */
        FIRST_OF_STEP,
        FIRST_OF_SEVERAL,
        LATER_IN_STEP
    }

    /** A loss as the step adds it up, and as its accumulators do. */
    public record Weighed(Score trained, Score counted) {
        static Weighed alike(Score score) {
            return new Weighed(score, score);
        }
    }

    /** Takes the loss, from labels and predictions to a scalar, and what saves its state. */
    public LossKind(BiFunction<NDList, NDList, NDArray> loss, Supplier<SavedState> saving) {
        this.loss = loss;
        doubling = new Doubling(saving);
    }

    /** Weighs a value by its rows. */
    public static Weighed weighMean(NDArray value, long rows) {
        return Weighed.alike(new Score(new Linearity(value).times(rows), rows));
    }

    /** Weighs what the loss has given for these labels and predictions. */
    public synchronized Weighed weigh(
            NDArray value, NDList labels, NDList predictions, long rows, Turn turn) {
        boolean wasGuessed = lastWasGuessed;
        Growth growth = growthOf(value, labels, predictions, rows, turn);
        Form form = growth.form() == Form.OTHER ? Form.MEAN_OF_ROWS : growth.form();
        if (form == Form.CONSTANT) {
            return weighConstant(value, growth, predictions.head(), rows, turn);
        }
        Ratio ratio = ratioOf(value, growth, rows);
        if (ratio != null) {
            form = Form.MEAN_OF_ITEMS;
        } else if (rows == 1 && last != Form.MEAN_OF_ITEMS && last != null) {
            form = last; // One row cannot tell a sum from a mean.
        }
        double unit = itemsInAWeight == 0 ? 1 : itemsInAWeight;
        boolean countsRows = ratio == null ? form != Form.SUM : ratio.knownCount() == rows * unit;
        if (turn != Turn.VALIDATION && last != null && last != form) {
            boolean areMeans = last != Form.SUM && form != Form.SUM;
            boolean isAlike = countsRows && lastCountedRows;
            if (turn == Turn.LATER_IN_STEP && !isAlike && (areMeans || !wasGuessed)) {
                throw new EngineException(
                        "The batches of this step cannot be combined, since the loss was "
                                + (describe(last) + " on one, and is " + describe(form))
                                + " on another. Give it the same terms on every batch, or step"
                                + " after each.");
            }
            isMixed |= areMeans;
        }
        if (turn != Turn.VALIDATION || last == null && form == Form.SUM) {
            last = form;
            lastCountedRows = countsRows;
        }
        if (ratio == null) {
            if (turn != Turn.VALIDATION && turn != Turn.LATER_IN_STEP) {
                carry(null);
            }
            return form == Form.SUM
                    ? Weighed.alike(new Score(value, null))
                    : weighMean(value, rows);
        }
        Weighed weighed = weighRatio(ratio, turn);
        // Only the figure, which spans steps, falls back on the rows.
        return new Weighed(
                divided(weighed.trained(), unit),
                isMixed ? weighMean(value, rows).counted() : divided(weighed.counted(), unit));
    }

    /** A plain mean counts by its elements too, once it has met a mask over the same elements. */
    private Ratio ratioOf(NDArray value, Growth growth, long rows) {
        boolean isMasked = growth.form() == Form.MEAN_OF_ITEMS;
        if (!isMasked && !growth.isOnePlainMean()) {
            return null;
        }
        Ratio ratio = new Ratio(value, growth);
        double items = ratio.itemsInARow(rows);
        if (firstMean == null || firstMean == growth.form()) {
            boolean isSteady = firstMean == null || isMasked || items == itemsInARow;
            itemsInARow = isSteady ? items : Double.NaN;
            firstMean = growth.form();
        } else if (itemsInAWeight == 0 && items == itemsInARow) {
            // Earlier plain means have counted by their rows, so weights keep that scale.
            itemsInAWeight = isMasked ? items : 1;
            last = isMasked && last == Form.MEAN_OF_ROWS ? Form.MEAN_OF_ITEMS : last;
        }
        return isMasked || itemsInAWeight > 0 ? ratio : null;
    }

    private static Score divided(Score score, double by) {
        return by == 1
                ? score
                : new Score(
                        score.sum().div(by),
                        ((NDArray) score.weight()).div(by),
                        score.floor() / by);
    }

    private static String describe(Form form) {
        return switch (form) {
            case SUM -> "a sum";
            case MEAN_OF_ITEMS -> "a mean over a count";
            default -> "neither a sum nor one mean over a count";
        };
    }

    private Growth growthOf(
            NDArray value, NDList labels, NDList predictions, long rows, Turn turn) {
        NDList arrays = new NDList(labels).addAll(predictions);
        int[] axes = RowFlow.axesOf(arrays, rows);
        Numbers numbers = new Numbers(new RowFlow(List.of(value), arrays, axes, rows));
        Doubling.Finding found = doubling.known(numbers);
        lastWasGuessed = false;
        if (found == null) {
            double[] values = numbers.values();
            Growth plain = new Growth(value, numbers, new int[values.length], false);
            int[] scaling = IntStream.range(0, values.length).filter(numbers::scales).toArray();
            // A mean times the rows is a sum, and so is a mean times half of them.
            boolean mayBeUndone =
                    plain.form() != Form.CONSTANT
                            && IntStream.of(scaling).anyMatch(numbers::mayUndoAMean);
            if (!plain.hasScaledSum() && !mayBeUndone || numbers.countNothing()) {
                return plain;
            }
            int[] guesses = IntStream.range(0, values.length).map(numbers::guess).toArray();
            Growth guessed = new Growth(value, numbers, guesses, false);
            boolean isAddedUp = turn == Turn.FIRST_OF_SEVERAL || turn == Turn.LATER_IN_STEP;
            // With no more than two rows, a 2 is as likely to halve a sum of squares.
            boolean isOverASize =
                    guessed.form() == Form.MEAN_OF_ROWS
                            && !numbers.followReads()
                            && IntStream.of(scaling)
                                    .anyMatch(
                                            i ->
                                                    guesses[i] != 0
                                                            && (numbers.isLong(i) || rows > 2));
            boolean isPlain =
                    plain.form() == Form.SUM && plain.hasPlainSum()
                            || plain.form() == Form.MEAN_OF_ROWS
                                    && IntStream.of(scaling).noneMatch(numbers::looksCounted);
            // A figure alone is not worth another call, if there is little doubt of it.
            if (!isAddedUp && (isOverASize || isPlain)) {
                lastWasGuessed = true;
                return isOverASize ? guessed : plain;
            }
            found = doubling.find(numbers, asOneFunction(labels.size()), arrays, axes);
            if (found == null) {
                requireNoDoubt(guessed, isAddedUp);
                return guessed;
            }
        }
        return new Growth(value, numbers, found.powers(), found.reads());
    }

    private UnaryOperator<NDList> asOneFunction(int labels) {
        return all -> new NDList(loss.apply(all.subNDList(0, labels), all.subNDList(labels)));
    }

    private static void requireNoDoubt(Growth guessed, boolean isAddedUp) {
        if (isAddedUp && guessed.form() == Form.SUM && !guessed.hasPlainSum()) {
            throw new EngineException(
                    "The loss is a sum times a number, and cannot be tried on other rows to tell"
                            + " whether that makes it a mean. Write it with mean(), or as a plain"
                            + " sum, or compute it from its labels and predictions alone.");
        }
    }

    /** A zero in place of a mean is padding. Backward still needs a way to the weights. */
    private Weighed weighConstant(
            NDArray value, Growth growth, NDArray prediction, long rows, Turn turn) {
        boolean isPadding = last == Form.MEAN_OF_ITEMS || last == null && growth.isNothing();
        if (!isPadding && last != Form.SUM) {
            return weighMean(value, rows);
        }
        if (turn != Turn.VALIDATION && turn != Turn.LATER_IN_STEP) {
            carry(null);
        }
        NDArray zero = prediction.sum().mul(0f);
        NDArray sum = isPadding || growth.isNothing() ? zero : zero.add(value);
        return Weighed.alike(new Score(sum, isPadding ? 0 : null));
    }

    /** The weights of a step's batches add up to the count of them all, raised to its floor. */
    private Weighed weighRatio(Ratio ratio, Turn turn) {
        NDArray count = ratio.count();
        Score counted = new Score(ratio.sum(count), count, ratio.floor());
        if (turn == Turn.VALIDATION) {
            return Weighed.alike(counted);
        }
        boolean follows = turn == Turn.LATER_IN_STEP;
        if (follows ? excess == null : ratio.floor() == 0) {
            carry(null);
            return Weighed.alike(counted);
        }
        double raisedBy = follows ? excess.toArray()[0].doubleValue() : 0;
        NDArray weight = count.sub(raisedBy).maximum(follows ? 0 : ratio.floor());
        carry(weight.sub(count).add(raisedBy));
        return new Weighed(new Score(ratio.sum(weight), weight), counted);
    }

    private void carry(NDArray newer) {
        if (excess != null) {
            excess.close();
        }
        excess = newer;
        if (newer != null) {
            newer.detach();
        }
    }
}
