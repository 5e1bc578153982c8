package dev.trainbridge.translate;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.List;
import java.util.stream.Stream;

/** Stacks records of one shape along a new first axis. Thread-safe. */
public class StackBatchifier implements Batchifier {
    public StackBatchifier() {}

    @Override
    public NDList batchify(NDList[] inputs) {
        if (inputs.length == 0) {
            throw new DataException("The batch is empty: it has 0 rows. Pass at least one record.");
        }
        if (Stream.of(inputs).anyMatch(input -> input.size() != inputs[0].size())) {
            throw new DataException(
                    "The records hold different numbers of arrays. Give each the same ones.");
        }
        NDList batch = new NDList();
        for (int i = 0; i < inputs[0].size(); i++) {
            int column = i;
            List<NDArray> rows = Stream.of(inputs).map(input -> input.get(column)).toList();
            batch.add(Copies.stack(rows, rows.get(0).getManager()));
        }
        return batch;
    }

    @Override
    public NDList[] unbatchify(NDList inputs) {
        NDList[] records = new NDList[inputs.isEmpty() ? 0 : (int) inputs.head().size(0)];
        for (int row = 0; row < records.length; row++) {
            records[row] = new NDList();
            for (NDArray array : inputs) {
                records[row].add(Copies.row(HostArray.of(array), row, array.getManager()));
            }
        }
        return records;
    }
}
