package dev.trainbridge.translate;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.util.Pair;
import dev.trainbridge.util.PairList;

/**
 * Transforms that run in turn, each on one array of a record. Not thread-safe while it is built.
 */
public class Pipeline {
    private final PairList<Integer, Transform> steps = new PairList<>();

    public Pipeline() {}

    public Pipeline(Transform... transforms) {
        for (Transform transform : transforms) {
            steps.add(0, transform);
        }
    }

    /** Appends a transform of the first array. */
    public Pipeline add(Transform transform) {
        return add(0, transform);
    }

    /** Appends a transform of the array at this index. */
    public Pipeline add(int index, Transform transform) {
        steps.add(index, transform);
        return this;
    }

    public NDList transform(NDList input) {
        NDList output = new NDList(input);
        for (Pair<Integer, Transform> step : steps) {
            NDArray before = output.get(step.getKey());
            NDArray after = step.getValue().transform(before);
            after.setName(before.getName());
            output.set(step.getKey(), after);
        }
        return output;
    }
}
