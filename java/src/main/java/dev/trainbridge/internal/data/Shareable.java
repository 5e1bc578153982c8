package dev.trainbridge.internal.data;

import dev.trainbridge.internal.training.Ranks;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import java.util.Iterator;

/** How a data set gives each rank its own rows. */
public interface Shareable {
    /** Returns one pass, with as many batches on every rank. */
    Iterator<Batch> pass(RandomAccessDataset dataset, NDManager manager, Ranks ranks);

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
