package dev.trainbridge.training.dataset;

import dev.trainbridge.ndarray.NDList;

/** One row of a data set. */
public class Record {
    private final NDList data;
    private final NDList labels;

    public Record(NDList data, NDList labels) {
        this.data = data;
        this.labels = labels;
    }

    public NDList getData() {
        return data;
    }

    public NDList getLabels() {
        return labels;
    }
}
