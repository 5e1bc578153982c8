package dev.trainbridge.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.training.dataset.Batch;
import java.util.Iterator;

/**
 * The batch that a trainer has handed out last. DJL validates on a batch's data alone, and a model
 * that translates needs its labels too.
 */
final class LastBatch {
    private volatile Batch last;

    Iterable<Batch> noting(Iterable<Batch> batches) {
        return () -> {
            Iterator<Batch> each = batches.iterator();
            return new Iterator<>() {
                @Override
                public boolean hasNext() {
                    return each.hasNext();
                }

                @Override
                public Batch next() {
                    last = each.next();
                    return last;
                }
            };
        };
    }

    /** Returns its first labels if these are its data, and else null. */
    NDArray labelsOf(NDList data) {
        Batch batch = last;
        NDManager manager = batch == null ? null : batch.getManager(); // A closed batch has none.
        if (manager == null || !manager.isOpen() || batch.getLabels().isEmpty()) {
            return null;
        }
        NDArray first = batch.getData().head();
        // They may have been copied to the trainer's device.
        boolean isSame = first == data.head() || first.contentEquals(data.head());
        return isSame ? batch.getLabels().head() : null;
    }
}
