package dev.trainbridge.training.dataset;

import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.translate.TranslateException;
import dev.trainbridge.util.Progress;
import java.io.IOException;
import java.util.stream.LongStream;

/** Some of another data set's records. */
final class Subset extends RandomAccessDataset {
    private final RandomAccessDataset whole;
    private final long[] members;

    Subset(RandomAccessDataset whole, long[] members) {
        super(whole);
        this.whole = whole;
        this.members = members;
    }

    @Override
    public Record get(NDManager manager, long index) throws IOException {
        return whole.get(manager, members[Math.toIntExact(index)]);
    }

    @Override
    protected long availableSize() {
        return members.length;
    }

    @Override
    public void prepare(Progress progress) throws IOException, TranslateException {
        whole.prepare(progress);
    }

    @Override
    Record gather(NDManager manager, long[] indices) throws IOException {
        return whole.gather(
                manager, LongStream.of(indices).map(index -> members[(int) index]).toArray());
    }

    @Override
    boolean worthPrefetching() {
        return whole.worthPrefetching();
    }
}
