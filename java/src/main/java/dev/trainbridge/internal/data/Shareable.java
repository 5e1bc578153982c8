package dev.trainbridge.internal.data;

import dev.trainbridge.internal.session.RankPart;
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

    /** A rank's rows of a batch. */
    sealed class Part extends Batch permits Spare {
        public final RankPart part;

        public Part(Batch own, int rows, int wholeRows) {
            super(
                    own.getManager(),
                    own.getData(),
                    own.getLabels(),
                    rows,
                    null,
                    null,
                    own.getProgress(),
                    own.getProgressTotal());
            part = new RankPart(rows, wholeRows, own.getManager());
        }
    }

    /** What a rank gets for a batch with no rows for it. Its one row counts for nothing. */
    final class Spare extends Part {
        public Spare(Batch example, int wholeRows) {
            super(example, 0, wholeRows);
        }
    }
}
