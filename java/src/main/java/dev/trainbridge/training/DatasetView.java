package dev.trainbridge.training;

import dev.trainbridge.internal.fit.DataMark;
import dev.trainbridge.internal.fit.DataView;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import dev.trainbridge.training.dataset.Record;
import dev.trainbridge.translate.TranslateException;
import java.io.IOException;
import java.util.List;

/** Reads one of our data sets for its marks. */
record DatasetView(Trainer trainer, Dataset dataset) implements DataView<TranslateException> {
    static long markOf(Batch batch) {
        return DataMark.Part.of(
                        batch.getData(), batch.getLabels() == null ? List.of() : batch.getLabels())
                .checksum();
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
        return Access.RECORDS.of((RandomAccessDataset) dataset).arrays();
    }

    @Override
    public DataMark.Part markOfRow(long index) throws IOException {
        try (NDManager manager = trainer.getManager().newSubManager()) {
            Record row = Access.RECORDS.of((RandomAccessDataset) dataset).row(manager, index);
            return DataMark.Part.of(row.getData(), row.getLabels());
        }
    }

    @Override
    public long markOfFirstBatch() throws IOException, TranslateException {
        for (Batch batch : trainer.iterateDataset(dataset)) {
            try (batch) {
                return markOf(batch);
            }
        }
        return 0;
    }
}
