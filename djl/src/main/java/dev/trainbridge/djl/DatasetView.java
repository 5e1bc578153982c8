package dev.trainbridge.djl;

import ai.djl.ndarray.NDList;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.BatchSampler;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.dataset.RandomAccessDataset;
import ai.djl.translate.TranslateException;
import ai.djl.util.RandomUtils;
import dev.trainbridge.internal.Fields;
import dev.trainbridge.internal.fit.DataMark;
import dev.trainbridge.internal.fit.DataView;
import dev.trainbridge.ndarray.NDArray;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;

/** Reads one of DJL's data sets for its marks. */
record DatasetView(Trainer trainer, Dataset dataset) implements DataView<TranslateException> {
    static long markOf(Batch batch) {
        return partOf(batch).checksum();
    }

    private static DataMark.Part partOf(Batch batch) {
        NDList labels = batch.getLabels() == null ? new NDList() : batch.getLabels();
        return DataMark.Part.of(Across.ours(batch.getData()), Across.ours(labels));
    }

    @Override
    public long rows() throws IOException, TranslateException {
        if (!(dataset instanceof RandomAccessDataset records)) {
            return -1;
        }
        records.prepare();
        return records.size();
    }

    @Override
    public List<NDArray> arrays() {
        List<NDArray> found = new ArrayList<>();
        Fields.of(dataset)
                .forEach(
                        (field, value) -> {
                            if (field.getDeclaringClass() == ArrayDataset.class
                                    && value instanceof ai.djl.ndarray.NDArray[] arrays) {
                                found.addAll(Across.ours(new NDList(arrays)));
                            }
                        });
        return found;
    }

    @Override
    public DataMark.Part markOfRow(long index) throws IOException, TranslateException {
        var alone = new BatchSampler(all -> List.of(index).iterator(), 1);
        RandomAccessDataset records = (RandomAccessDataset) dataset;
        return markOfFirst(records.getData(trainer.getManager(), alone));
    }

    @Override
    public long markOfFirstBatch() throws IOException, TranslateException {
        return markOfFirst(dataset.getData(trainer.getManager())).checksum();
    }

    @Override
    public void seed(long seed) {
        RandomUtils.RANDOM.setSeed(seed);
    }

    private static DataMark.Part markOfFirst(Iterable<Batch> batches) {
        for (Batch batch : batches) {
            try (batch) {
                return partOf(batch);
            }
        }
        return new DataMark.Part(0, 0);
    }
}
