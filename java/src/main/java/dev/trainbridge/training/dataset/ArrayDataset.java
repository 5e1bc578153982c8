package dev.trainbridge.training.dataset;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.translate.Batchifier;
import dev.trainbridge.util.Progress;
import java.io.IOException;
import java.util.List;
import java.util.function.Function;
import java.util.stream.Stream;

/** The rows of arrays in memory, which must stay open while it is used. */
public class ArrayDataset extends RandomAccessDataset {
    protected NDArray[] data;
    protected NDArray[] labels;

    /** A subclass with a builder of its own sets the arrays when it is prepared. */
    public ArrayDataset(BaseBuilder<?> builder) {
        super(builder);
        if (builder instanceof Builder arrays) {
            data = arrays.data;
            labels = arrays.labels;
        }
    }

    @Override
    public Record get(NDManager manager, long index) {
        return select(array -> Copies.row(array, index, manager));
    }

    @Override
    protected long availableSize() {
        return data[0].size(0);
    }

    @Override
    public void prepare(Progress progress) throws IOException {}

    @Override
    Record gather(NDManager manager, long[] indices) throws IOException {
        return isPlain()
                ? select(array -> Copies.rows(array, indices, manager))
                : super.gather(manager, indices);
    }

    @Override
    boolean worthPrefetching() {
        return !isPlain();
    }

    /** Tells whether a batch is nothing but a copy of some rows. */
    private boolean isPlain() {
        return getClass() == ArrayDataset.class
                && pipeline == null
                && targetPipeline == null
                && dataBatchifier == Batchifier.STACK
                && labelBatchifier == Batchifier.STACK;
    }

    private Record select(Function<HostArray, NDArray> rows) {
        Function<NDArray[], NDList> each =
                arrays ->
                        new NDList(
                                Stream.ofNullable(arrays)
                                        .flatMap(Stream::of)
                                        .map(HostArray::of)
                                        .map(rows)
                                        .toList());
        return new Record(each.apply(data), each.apply(labels));
    }

    /** Builds an {@link ArrayDataset}. */
    public static final class Builder extends BaseBuilder<Builder> {
        private NDArray[] data = {};
        private NDArray[] labels = {};

        public Builder() {}

        public Builder setData(NDArray... data) {
            this.data = data.clone();
            return this;
        }

        public Builder optLabels(NDArray... labels) {
            this.labels = labels == null ? new NDArray[0] : labels.clone();
            return this;
        }

        public ArrayDataset build() {
            Settings.required("setData", data.length == 0 ? null : data);
            List<Shape> shapes =
                    Stream.concat(Stream.of(data), Stream.of(labels))
                            .map(NDArray::getShape)
                            .toList();
            if (shapes.stream()
                    .anyMatch(shape -> shape.isScalar() || shape.head() != shapes.get(0).head())) {
                throw new DataException(
                        "The data and the labels disagree on the number of rows: their shapes are "
                                + shapes
                                + ". Give each one row per example along its first axis.");
            }
            if (shapes.get(0).head() == 0) {
                throw new DataException(
                        "The data set is empty: it has 0 rows. Give it at least one.");
            }
            return new ArrayDataset(this);
        }

        @Override
        protected Builder self() {
            return this;
        }
    }
}
