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
import dev.trainbridge.internal.array.Score.Way;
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
    private final Supplier<SavedState> saving;
    private final Doubling doubling = new Doubling();
    private final Floors floors = new Floors();
    private Form last; // Null before the first batch that has shown one.
    private List<String> lastKey; // Of its numbers.
    private boolean lastWasGuessed;
    private boolean lastCountedRows; // Its count was the number of its rows.
    private Way lastWay; // Of its figure.
    private Form firstMean; // Plain or masked.
    private double itemsInARow; // In means of that form. NaN if plain ones have differed.
    private double itemsInAWeight; // 0 until a plain mean has met a masked one like it.
    private boolean stepHasCount;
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
        this.saving = saving;
    }

    /** Weighs a value by its rows. */
    public static Weighed weighByRows(NDArray value, long rows, Way way) {
        return Weighed.alike(new Score(new Linearity(value).times(rows), rows, 0, way));
    }

    /** Weighs what the loss has given for these labels and predictions. */
    public synchronized Weighed weigh(
            NDArray value, NDList labels, NDList predictions, long rows, Turn turn) {
        if (turn == Turn.FIRST_OF_STEP || turn == Turn.FIRST_OF_SEVERAL) {
            stepHasCount = false;
            carry(null);
        }
        List<String> guessedKey = lastWasGuessed ? lastKey : null;
        Growth growth = growthOf(value, labels, predictions, rows, turn);
        if (growth.form() == Form.CONSTANT) {
            return weighConstant(value, growth, predictions.head(), rows);
        }
        Ratio ratio = ratioOf(value, growth, rows);
        // One row cannot tell a sum from a mean.
        if (ratio != null || rows > 1 || lastWay == null || lastWay == Way.ITEMS) {
            lastWay = wayOf(growth, ratio);
        }
        Form plain = lastWay == Way.SUM ? Form.SUM : Form.MEAN_OF_ROWS;
        Form form = ratio == null ? plain : Form.MEAN_OF_ITEMS;
        double unit = itemsInAWeight == 0 ? 1 : itemsInAWeight;
        boolean countsRows = ratio == null ? form != Form.SUM : ratio.knownCount() == rows * unit;
        if (turn == Turn.LATER_IN_STEP && last != null && last != form) {
            boolean areMeans = last != Form.SUM && form != Form.SUM;
            if (!(countsRows && lastCountedRows) && (areMeans || !lastKey.equals(guessedKey))) {
                throw new EngineException(
                        "The batches of this step cannot be combined, since the loss was "
                                + (describe(last) + " on one, and is " + describe(form))
                                + " on another. Give it the same terms on every batch, or step"
                                + " after each.");
            }
        }
        if (turn != Turn.VALIDATION || last == null && form == Form.SUM) {
            last = form;
            lastCountedRows = countsRows;
        }
        if (ratio == null) {
            return form == Form.SUM ? weighSum(value) : weighByRows(value, rows, lastWay);
        }
        Weighed weighed = weighRatio(ratio, turn);
        return new Weighed(divided(weighed.trained(), unit), divided(weighed.counted(), unit));
    }

    private Way wayOf(Growth growth, Ratio ratio) {
        if (ratio != null) { // Masked means that have joined plain ones have those ones' unit.
            return itemsInAWeight > 0 && firstMean == Form.MEAN_OF_ROWS ? Way.MEAN : Way.ITEMS;
        }
        return switch (growth.form()) {
            case SUM -> Way.SUM;
            case MEAN_OF_ROWS -> lastWasGuessed ? Way.GUESSED_MEAN : Way.MEAN;
            default -> Way.OTHER;
        };
    }

    /** The devices' totals keep their weights, so that another kind of batch can follow. */
    private static Weighed weighSum(NDArray value) {
        return new Weighed(new Score(value, null), new Score(value, 0, 0, Way.SUM));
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
                        score.floor() / by,
                        score.way());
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
        Trial.Code code = new Trial.Code(asOneFunction(labels.size()), arrays, axes, saving);
        Numbers numbers = new Numbers(new RowFlow(List.of(value), arrays, axes, rows));
        boolean isAddedUp = turn == Turn.FIRST_OF_SEVERAL || turn == Turn.LATER_IN_STEP;
        lastWasGuessed = false;
        lastKey = numbers.key();
        Doubling.Finding found = doubling.known(numbers);
        if (found == null) {
            int[] none = new int[numbers.values().length];
            Growth plain = new Growth(value, numbers, none, false);
            // A mean times the rows is a sum, and so is a mean times any part of them.
            boolean mayBeUndone =
                    plain.form() != Form.CONSTANT
                                    && numbers.scaling().anyMatch(numbers::mayUndoAMean)
                            || isAddedUp && plain.isScaledMean();
            if (!plain.hasScaledSum() && !mayBeUndone || numbers.countNothing()) {
                lastWasGuessed = plain.isScaledMean();
                return plain;
            }
            if (plain.hasScaledSum() && floors.uncover(numbers, code)) {
                return new Growth(value, numbers, none, false);
            }
            Growth guessed = guess(value, numbers);
            // A figure alone is not worth another call, if there is little doubt of it.
            if (!isAddedUp && isOverASize(guessed, numbers)) {
                lastWasGuessed = true;
                return guessed;
            }
            if (!isAddedUp && isPlain(plain, numbers)) {
                lastWasGuessed = true;
                return plain;
            }
            found = doubling.find(numbers, code);
            if (found == null) {
                lastWasGuessed = !isAddedUp;
                return requireNoDoubt(guessed, isAddedUp);
            }
        } else if (found.reads() && !numbers.countNothing()) {
            floors.uncover(numbers, code);
        }
        Growth growth = new Growth(value, numbers, found.powers(), found.reads());
        return found.isSure() ? growth : requireNoDoubt(growth, isAddedUp);
    }

    /** Takes a number that equals the rows for them, and a divisor that was read for a count. */
    private static Growth guess(NDArray value, Numbers numbers) {
        int[] powers = IntStream.range(0, numbers.values().length).map(numbers::guess).toArray();
        int[] read =
                numbers.scaling().filter(numbers::dividesASum).filter(numbers::wasRead).toArray();
        IntStream.of(read).forEach(i -> powers[i] = 1);
        return new Growth(value, numbers, powers, read.length > 0);
    }

    /** With no more than two rows, a 2 is as likely to halve a sum of squares. */
    private static boolean isOverASize(Growth guessed, Numbers numbers) {
        return guessed.form() == Form.MEAN_OF_ROWS
                && !numbers.followReads()
                && numbers.scaling()
                        .filter(i -> numbers.isLong(i) || numbers.rows() > 2)
                        .anyMatch(i -> numbers.guess(i) != 0);
    }

    private static boolean isPlain(Growth plain, Numbers numbers) {
        return plain.form() == Form.SUM && plain.hasPlainSum()
                || plain.form() == Form.MEAN_OF_ROWS
                        && numbers.scaling().noneMatch(numbers::looksCounted);
    }

    private UnaryOperator<NDList> asOneFunction(int labels) {
        return all -> new NDList(loss.apply(all.subNDList(0, labels), all.subNDList(labels)));
    }

    private static Growth requireNoDoubt(Growth guessed, boolean isAddedUp) {
        if (isAddedUp && guessed.form() == Form.SUM && !guessed.hasPlainSum()) {
            throw new EngineException(
                    "The loss is a sum times a number, and cannot be tried on other rows to tell"
                            + " whether that makes it a mean. Write it with mean(), or as a plain"
                            + " sum, or compute it from its labels and predictions alone.");
        }
        return guessed;
    }

    /** A zero in place of a mean is padding. Backward still needs a way to the weights. */
    private Weighed weighConstant(NDArray value, Growth growth, NDArray prediction, long rows) {
        boolean isPadding = last == Form.MEAN_OF_ITEMS || last == null && growth.isNothing();
        if (!isPadding && last != Form.SUM) {
            return weighByRows(value, rows, Way.OTHER);
        }
        NDArray zero = prediction.sum().mul(0f);
        return isPadding
                ? Weighed.alike(new Score(zero, 0))
                : weighSum(growth.isNothing() ? zero : zero.add(value));
    }

    /** The weights of a step's batches add up to the count of them all, raised to its floor. */
    private Weighed weighRatio(Ratio ratio, Turn turn) {
        NDArray count = ratio.count();
        Score counted = new Score(ratio.sum(count), count, ratio.floor(), lastWay);
        if (turn == Turn.VALIDATION) {
            return Weighed.alike(counted);
        }
        boolean follows = stepHasCount;
        stepHasCount = true;
        if (follows ? excess == null : ratio.floor() == 0) {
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
