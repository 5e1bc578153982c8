package dev.trainbridge.training.dataset;

import dev.trainbridge.internal.array.SizeReads;
import dev.trainbridge.internal.data.Shareable;
import dev.trainbridge.internal.session.RankPart;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.translate.Batchifier;

/** Rows of data and their labels. Closing it closes its manager. */
public class Batch implements AutoCloseable {
    private final NDManager manager;
    private final NDList data;
    private final NDList labels;
    private final int size;
    private final long progress;
    private final long progressTotal;

    /**
     * Makes a batch, and moves its arrays to its manager. The batchifiers play no further part: a
     * trainer cuts every array along its first axis.
     */
    public Batch(
            NDManager manager,
            NDList data,
            NDList labels,
            int size,
            Batchifier dataBatchifier,
            Batchifier labelBatchifier,
            long progress,
            long progressTotal) {
        this.manager = manager;
        this.data = data;
        this.labels = labels == null ? new NDList() : labels;
        this.size = size;
        this.progress = progress;
        this.progressTotal = progressTotal;
        data.attach(manager);
        this.labels.attach(manager);
    }

    public NDManager getManager() {
        return manager;
    }

    public NDList getData() {
        noteUse();
        return data;
    }

    public NDList getLabels() {
        noteUse();
        return labels;
    }

    public int getSize() {
        return (int) SizeReads.note(size);
    }

    /** Returns how many rows of the pass have been given, these included. */
    public long getProgress() {
        return progress;
    }

    public long getProgressTotal() {
        return progressTotal;
    }

    @Override
    public void close() {
        manager.close();
    }

    private void noteUse() {
        RankPart.noteUse(this instanceof Shareable.Part ofAJob ? ofAJob.part : null);
    }
}
