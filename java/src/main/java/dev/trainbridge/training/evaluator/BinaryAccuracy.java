package dev.trainbridge.training.evaluator;

import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.util.Pair;

/**
 * The share of scores that reach a threshold, 0 by default, exactly when their label is positive.
 */
public class BinaryAccuracy extends AbstractAccuracy {
    private final float threshold;

    public BinaryAccuracy() {
        this(0);
    }

    public BinaryAccuracy(float threshold) {
        this("BinaryAccuracy", threshold);
    }

    public BinaryAccuracy(String name, float threshold) {
        this(name, threshold, 1);
    }

    public BinaryAccuracy(String name, float threshold, int axis) {
        super(name, axis);
        this.threshold = threshold;
    }

    @Override
    protected Pair<Long, NDArray> accuracyHelper(NDList labels, NDList predictions) {
        NDArray chosen = predictions.head().gte(threshold);
        return new Pair<>(
                chosen.size(),
                chosen.eq(Shapes.labelsAs(labels.head(), chosen.getShape()).gt(0.5)).sum());
    }
}
