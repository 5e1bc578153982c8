package dev.trainbridge.training.evaluator;

import dev.trainbridge.internal.array.Shapes;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.util.Pair;

/** The share of rows whose highest score is at the label, which is a class number or one-hot. */
public class Accuracy extends AbstractAccuracy {
    public Accuracy() {
        this("Accuracy");
    }

    public Accuracy(String name) {
        super(name);
    }

    public Accuracy(String name, int axis) {
        super(name, axis);
    }

    @Override
    protected Pair<Long, NDArray> accuracyHelper(NDList labels, NDList predictions) {
        NDArray chosen = predictions.head().argMax(axis);
        NDArray label = labels.head();
        boolean oneHot = label.getShape().equals(predictions.head().getShape());
        NDArray classes = oneHot ? label.argMax(axis) : Shapes.labelsAs(label, chosen.getShape());
        return new Pair<>(chosen.size(), chosen.eq(classes.toType(DataType.INT64, false)).sum());
    }
}
