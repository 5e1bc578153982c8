package dev.trainbridge.internal.data;

import dev.trainbridge.internal.session.Ranks;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Record;
import java.io.IOException;
import java.util.Iterator;
import java.util.List;

/** How a data set gives each rank its own rows, and a resumed run a look at them. */
public interface Shareable {
    /** Returns one pass, with as many batches on every rank. */
    Iterator<Batch> pass(NDManager manager, Ranks ranks);

    /** Returns a batch of one row, after its transforms. */
    Record row(NDManager manager, long index) throws IOException;

    /** Returns the arrays of an ArrayDataset, and none for any other. */
    List<NDArray> arrays();

    /** What a rank gets for a batch with no rows for it. A trainer computes nothing on it. */
    final class Spare extends Batch {
        public Spare(Batch example) {
            super(
                    example.getManager(),
                    example.getData(),
                    example.getLabels(),
                    0,
                    null,
                    null,
                    example.getProgress(),
                    example.getProgressTotal());
        }
    }
}
