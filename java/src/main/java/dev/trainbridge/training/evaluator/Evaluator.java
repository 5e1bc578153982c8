package dev.trainbridge.training.evaluator;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Overrides;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Score;
import dev.trainbridge.internal.session.LossKind;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.internal.training.Ledger;
import dev.trainbridge.internal.training.Weigher;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/**
 * A measure of predictions against labels. It sees the whole batch. Accumulators hold sums and
 * counts, so uneven batches weigh what they should. Thread-safe.
 *
 * <p>A subclass that overrides {@link #updateAccumulator} or {@link #updateAccumulators} is called
 * after each batch, with the predictions on the host, and may keep what it likes.
 */
public abstract class Evaluator {
    static {
        Access.LEDGER.grant(evaluator -> evaluator.ledger);
    }

    /** For a subclass with accumulators of its own to count in. */
    protected Map<String, Long> totalInstances = new ConcurrentHashMap<>();

    private final String name;
    private final Ledger ledger;
    private final Weigher weigher;

    @SuppressWarnings("this-escape") // The ledger calls nothing until it is used.
    public Evaluator(String name) {
        this.name = name;
        weigher = new Weigher(this);
        Set<String> overridden = Overrides.of(this, Evaluator.class);
        ledger =
                new Ledger(
                        this::score,
                        overridden.contains("updateAccumulator")
                                || overridden.contains("updateAccumulators"));
    }

    public String getName() {
        return name;
    }

    /** Returns the measure's mean or sum over the batch, or its value for each row. */
    public abstract NDArray evaluate(NDList labels, NDList predictions);

    public void addAccumulator(String key) {
        ledger.reset(key);
    }

    public void resetAccumulator(String key) {
        ledger.reset(key);
    }

    public void updateAccumulators(String[] keys, NDList labels, NDList predictions) {
        for (String key : keys) {
            updateAccumulator(key, labels, predictions);
        }
    }

    /** Adds a batch to an accumulator. */
    public void updateAccumulator(String key, NDList labels, NDList predictions) {
        Recording own = Recording.current() == null ? Recording.measuring(null) : null;
        try (own) {
            ledger.add(key, labels, predictions, rowsOf(labels, predictions));
        }
    }

    /** Returns an accumulator's mean, or the total of a sum. It is NaN while it is empty. */
    public float getAccumulator(String key) {
        return ledger.figure(key).value();
    }

    /** Throws unless the two have as many rows. */
    protected void checkLabelShapes(NDArray labels, NDArray predictions) {
        checkLabelShapes(labels, predictions, true);
    }

    /** Throws unless the two have as many rows, or else one shape. */
    protected void checkLabelShapes(NDArray labels, NDArray predictions, boolean checkDimOnly) {
        if (checkDimOnly
                ? labels.size(0) != predictions.size(0)
                : !labels.getShape().equals(predictions.getShape())) {
            throw new DataException(
                    "The labels have shape "
                            + labels.getShape()
                            + ", and the predictions "
                            + predictions.getShape()
                            + ". Check the size of the last layer and the shape of the labels.");
        }
    }

    Score score(NDList labels, NDList predictions) {
        long rows = rowsOf(labels, predictions);
        return weigher.weigh(labels, predictions, rows, LossKind.Turn.VALIDATION).counted();
    }

    private static long rowsOf(NDList labels, NDList predictions) {
        return (labels.isEmpty() ? predictions : labels).head().size(0);
    }
}
