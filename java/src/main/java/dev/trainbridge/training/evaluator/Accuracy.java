package dev.trainbridge.training.evaluator;

import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.util.Pair;

/**
 * The share of rows whose highest score is at the label, which is a class number or one-hot. A lone
 * score is a logit, and is read by its sign. For a probability use {@code BinaryAccuracy(0.5f)}.
 */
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
        NDArray label = labels.head();
        Shape shape = predictions.head().getShape();
        if (shape.dimension() == 1 && axis == 1
                || shape.get(axis < 0 ? axis + shape.dimension() : axis) == 1) {
            NDArray positive = Shapes.labelsAs(label, shape).gt(0.5);
            return new Pair<>(shape.size(), predictions.head().gt(0).eq(positive).sum());
        }
        NDArray chosen = predictions.head().argMax(axis);
        boolean oneHot = label.getShape().equals(shape);
        NDArray classes = oneHot ? label.argMax(axis) : Shapes.labelsAs(label, chosen.getShape());
        return new Pair<>(chosen.size(), chosen.eq(classes.toType(DataType.INT64, false)).sum());
    }
}
