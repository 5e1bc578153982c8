package dev.trainbridge.training.dataset;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.data.Shareable;
import dev.trainbridge.internal.session.Ranks;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.translate.Batchifier;
import dev.trainbridge.translate.Pipeline;
import dev.trainbridge.translate.Transform;
import dev.trainbridge.translate.TranslateException;
import java.io.IOException;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.Objects;
import java.util.function.IntFunction;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/**
 * A data set whose records can be fetched by index.
 *
 * <p>The next batch is prepared on another thread while this one trains. Within a pass, {@link
 * #get} is called by one thread at a time.
 */
public abstract class RandomAccessDataset implements Dataset {
    protected Batchifier dataBatchifier;
    protected Batchifier labelBatchifier;
    protected Pipeline pipeline;
    protected Pipeline targetPipeline;
    protected long limit;

    private final Sampling sampling;

    private record Sampling(int batchSize, boolean random, boolean dropLast) {}

    static {
        Access.RECORDS.grant(Shared::new);
    }

    private record Shared(RandomAccessDataset dataset) implements Shareable {
        @Override
        public Iterator<Batch> pass(NDManager manager, Ranks ranks) {
            return dataset.pass(manager, ranks.commonSeed(), ranks);
        }

        @Override
        public Record row(NDManager manager, long index) throws IOException {
            return dataset.gather(manager, new long[] {index});
        }

        @Override
        public List<NDArray> arrays() {
            return dataset instanceof ArrayDataset held
                    ? Stream.of(held.data, held.labels)
                            .filter(Objects::nonNull)
                            .flatMap(Stream::of)
                            .toList()
                    : List.of();
        }
    }

    public RandomAccessDataset(BaseBuilder<?> builder) {
        sampling = Settings.required("setSampling", builder.sampling);
        dataBatchifier = builder.dataBatchifier;
        labelBatchifier = builder.labelBatchifier;
        pipeline = builder.pipeline;
        targetPipeline = builder.targetPipeline;
        limit = builder.limit;
    }

    RandomAccessDataset(RandomAccessDataset whole) {
        sampling = whole.sampling;
        limit = Long.MAX_VALUE;
    }

    /** Returns a record, whose arrays should belong to this manager. */
    public abstract Record get(NDManager manager, long index) throws IOException;

    /** Returns the number of records, before any limit. */
    protected abstract long availableSize();

    public long size() {
        return Math.min(limit, availableSize());
    }

    @Override
    public Iterable<Batch> getData(NDManager manager) throws IOException, TranslateException {
        prepare();
        return () -> pass(manager, Randomness.stream().nextLong(), null);
    }

    /** Deals the records out at random, in these proportions. The last part takes the remainder. */
    public RandomAccessDataset[] randomSplit(int... ratio) throws IOException, TranslateException {
        if (ratio.length < 2 || IntStream.of(ratio).anyMatch(part -> part < 1)) {
            throw new IllegalArgumentException(
                    Arrays.toString(ratio)
                            + " cannot split a data set. Give two or more positive numbers.");
        }
        prepare();
        long[] order = order(true, Randomness.stream().nextLong());
        long whole = IntStream.of(ratio).asLongStream().sum();
        RandomAccessDataset[] parts = new RandomAccessDataset[ratio.length];
        int from = 0;
        for (int i = 0; i < parts.length; i++) {
            int to =
                    i == parts.length - 1
                            ? order.length
                            : from + (int) ((long) order.length * ratio[i] / whole);
            parts[i] = new Subset(this, Arrays.copyOfRange(order, from, to));
            from = to;
        }
        return parts;
    }

    public RandomAccessDataset subDataset(int fromIndex, int toIndex) {
        Objects.checkFromToIndex(fromIndex, toIndex, size());
        return new Subset(this, LongStream.range(fromIndex, toIndex).toArray());
    }

    public RandomAccessDataset subDataset(List<Long> subIndices) {
        return new Subset(
                this,
                subIndices.stream()
                        .mapToLong(index -> Objects.checkIndex(index, size()))
                        .toArray());
    }

    /** Fetches, transforms and joins these records. */
    Record gather(NDManager manager, long[] indices) throws IOException {
        NDList[] data = new NDList[indices.length];
        NDList[] labels = new NDList[indices.length];
        try (NDManager scratch = manager.newSubManager()) {
            for (int i = 0; i < indices.length; i++) {
                Record row = get(scratch, indices[i]);
                data[i] = transformed(pipeline, row.getData(), scratch);
                labels[i] = transformed(targetPipeline, row.getLabels(), scratch);
            }
            Record joined =
                    new Record(dataBatchifier.batchify(data), labelBatchifier.batchify(labels));
            joined.getData().attach(manager);
            joined.getLabels().attach(manager);
            return joined;
        }
    }

    /** Tells whether a batch takes long enough to be worth handing to another thread. */
    boolean worthPrefetching() {
        return true;
    }

    /** The ranks are null unless they share each batch out. */
    private Iterator<Batch> pass(NDManager manager, long seed, Ranks ranks) {
        long[] order = order(sampling.random, seed);
        int size = sampling.batchSize;
        int batches = (int) ((order.length + (sampling.dropLast ? 0L : size - 1L)) / size);
        IntFunction<Batch> batchAt =
                number -> {
                    int end = (int) Math.min((number + 1L) * size, order.length);
                    long[] all = Arrays.copyOfRange(order, number * size, end);
                    if (ranks == null) {
                        return batch(manager, all, end, order.length);
                    }
                    long[] own = ranks.ownPart(all);
                    long[] given = own.length > 0 ? own : new long[] {order[0]};
                    Batch batch = batch(manager, given, end, order.length);
                    return own.length > 0
                            ? new Shareable.Part(batch, own.length, all.length)
                            : new Shareable.Spare(batch, all.length);
                };
        return worthPrefetching()
                ? new Prefetcher<>(batches, batchAt)
                : IntStream.range(0, batches).mapToObj(batchAt).iterator();
    }

    private Batch batch(NDManager parent, long[] indices, long progress, long total) {
        NDManager manager = parent.newSubManager();
        Batch batch = null;
        try {
            Record rows = gather(manager, indices);
            batch =
                    new Batch(
                            manager,
                            rows.getData(),
                            rows.getLabels(),
                            indices.length,
                            dataBatchifier,
                            labelBatchifier,
                            progress,
                            total);
            return batch;
        } catch (IOException e) {
            throw new DataException(e.getMessage(), e);
        } finally {
            if (batch == null) {
                manager.close();
            }
        }
    }

    private long[] order(boolean random, long seed) {
        int size = Math.toIntExact(size());
        return (random
                        ? IntStream.of(Randomness.permutation(size, seed))
                        : IntStream.range(0, size))
                .asLongStream()
                .toArray();
    }

    private static NDList transformed(Pipeline pipeline, NDList arrays, NDManager scratch) {
        NDList own = new NDList();
        for (NDArray array : arrays == null ? own : arrays) {
            // What is made from an array that the data set keeps would pile up in that one's
            // manager.
            own.add(
                    array.getManager() == scratch
                            ? array
                            : Copies.duplicate(HostArray.of(array), scratch));
            own.get(own.size() - 1).setName(array.getName());
        }
        return pipeline == null ? own : pipeline.transform(own);
    }

    /** The settings that all such data sets have. */
    public abstract static class BaseBuilder<T extends BaseBuilder<T>> {
        protected Batchifier dataBatchifier = Batchifier.STACK;
        protected Batchifier labelBatchifier = Batchifier.STACK;
        protected Pipeline pipeline;
        protected Pipeline targetPipeline;
        protected long limit = Long.MAX_VALUE;

        private Sampling sampling;

        public BaseBuilder() {}

        /**
         * Sets the batch size, and whether each pass has a new order. The last batch may be short.
         */
        public T setSampling(int batchSize, boolean random) {
            return setSampling(batchSize, random, false);
        }

        public T setSampling(int batchSize, boolean random, boolean dropLast) {
            sampling =
                    new Sampling(
                            (int) Settings.positive("setSampling", batchSize), random, dropLast);
            return self();
        }

        public T optDataBatchifier(Batchifier dataBatchifier) {
            this.dataBatchifier = dataBatchifier;
            return self();
        }

        public T optLabelBatchifier(Batchifier labelBatchifier) {
            this.labelBatchifier = labelBatchifier;
            return self();
        }

        public T optPipeline(Pipeline pipeline) {
            this.pipeline = pipeline;
            return self();
        }

        public T addTransform(Transform transform) {
            return optPipeline((pipeline == null ? new Pipeline() : pipeline).add(transform));
        }

        public T optTargetPipeline(Pipeline targetPipeline) {
            this.targetPipeline = targetPipeline;
            return self();
        }

        public T addTargetTransform(Transform transform) {
            return optTargetPipeline(
                    (targetPipeline == null ? new Pipeline() : targetPipeline).add(transform));
        }

        /** Uses only the first so many records. */
        public T optLimit(long limit) {
            this.limit = Settings.positive("optLimit", limit);
            return self();
        }

        protected abstract T self();
    }
}
