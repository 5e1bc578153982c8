package dev.trainbridge.training.evaluator;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.ops.Reductions;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.util.Pair;

/** The share of rows whose label is among the k highest scores. A tie goes to the later class. */
public class TopKAccuracy extends AbstractAccuracy {
    private final int topK;

    public TopKAccuracy(int topK) {
        this("Top_" + topK + "_Accuracy", topK);
    }

    public TopKAccuracy(String name, int topK) {
        super(name);
        this.topK = (int) Settings.positive("the constructor", topK);
    }

    @Override
    protected Pair<Long, NDArray> accuracyHelper(NDList labels, NDList predictions) {
        NDArray scores = predictions.head().swapAxes(axis, -1);
        NDArray own = Reductions.pick(scores, labels.head(), -1).expandDims(-1);
        NDArray later =
                scores.getManager()
                        .arange((int) scores.size(-1))
                        .gt(labels.head().reshape(own.getShape()));
        NDArray ahead = scores.gt(own).logicalOr(scores.eq(own).logicalAnd(later));
        return new Pair<>(own.size(), ahead.sum(new int[] {-1}).lt(topK).sum());
    }
}
