package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Growth;
import dev.trainbridge.internal.array.Linearity;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.array.ShapeInference;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import java.util.function.BiFunction;
import java.util.function.UnaryOperator;

/**
 * Finds how a loss's batches combine, in a step and in an epoch: by their rows, unless the loss is
 * a plain sum or one sum over another.
 */
public final class LossKind {
    private final BiFunction<NDList, NDList, NDArray> loss;
    // For a sum times a number, which is a mean if the number follows the rows. Null until needed.
    private Boolean trainsAsSum;
    private Boolean countsAsSum;

    /** A loss as the step adds it up, and as its accumulators do. */
    public record Weighed(Score trained, Score counted) {
        static Weighed alike(Score score) {
            return new Weighed(score, score);
        }
    }

    /** Takes the loss, from labels and predictions to a scalar. */
    public LossKind(BiFunction<NDList, NDList, NDArray> loss) {
        this.loss = loss;
    }

    /** Weighs a value of a loss that is known to be no sum. */
    public static Weighed weighMean(NDArray value, long rows) {
        Linearity parts = new Linearity(value);
        Score ratio = parts.asRatio();
        return Weighed.alike(ratio == null ? new Score(parts.times(rows), rows) : ratio);
    }

    /**
     * Weighs what the loss has given for these labels and predictions.
     *
     * @param isAddedUp whether the update depends on the answer, as that of one batch does not
     */
    public Weighed weigh(
            NDArray value, NDList labels, NDList predictions, long rows, boolean isAddedUp) {
        Linearity parts = new Linearity(value);
        Score ratio = parts.asRatio();
        if (ratio != null) {
            return Weighed.alike(ratio);
        }
        Score sum = new Score(value, null);
        Growth growth = new Growth(value, rows);
        if (growth.isSurelySum()) {
            return Weighed.alike(sum);
        }
        Score mean = new Score(parts.times(rows), rows);
        if (!growth.mayBeSum()) {
            return Weighed.alike(mean);
        }
        countsAsSum = countsAsSum == null ? growth.looksLikeSum() : countsAsSum;
        if (trainsAsSum == null && isAddedUp) {
            trainsAsSum = doublesWithRows(labels, predictions, rows, growth);
        }
        return new Weighed(Boolean.TRUE.equals(trainsAsSum) ? sum : mean, countsAsSum ? sum : mean);
    }

    /**
     * Shows the loss twice the rows, and computes nothing. A loss may keep state, so this is done
     * only once, and only if batches are added up, when the update depends on the answer.
     */
    private boolean doublesWithRows(NDList labels, NDList predictions, long rows, Growth growth) {
        Recording recording = Recording.open(Recording.Purpose.LOOKING, null);
        try (recording;
                NDManager scratch = predictions.getManager().getEngine().newBaseManager()) {
            UnaryOperator<NDArray> doubled =
                    array ->
                            ShapeInference.zeros(
                                    scratch,
                                    BatchRows.resized(array.getShape(), rows, 2 * rows),
                                    array.getDataType());
            NDList moreLabels = new NDList(labels.stream().map(doubled).toList());
            NDList more = new NDList(predictions.stream().map(doubled).toList());
            recording.handOut(new NDList(more).addAll(moreLabels));
            return growth.doublesIn(new Growth(loss.apply(moreLabels, more), 2 * rows));
        } catch (IllegalArgumentException | IndexOutOfBoundsException forOneSizeOnly) {
            return false;
        }
    }
}
