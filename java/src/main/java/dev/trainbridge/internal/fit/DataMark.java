package dev.trainbridge.internal.fit;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.ndarray.NDArray;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.stream.Stream;
import java.util.zip.CRC32;

/**
 * Checksums by which a resumed run notices that it has been given other data.
 *
 * @param rows -1 without random access
 * @param inMemory of an ArrayDataset's arrays
 * @param sample of some rows after their transforms, or else of a first batch
 * @param all of every row of a small data set that is not in memory, and else {@link #UNREAD}
 */
public record DataMark(long rows, long inMemory, long sample, long all) {
    private static final long UNREAD = -1;
    private static final int SAMPLED_ROWS = 32;
    private static final int MOST_ROWS_READ = 4096;
    private static final int MOST_VALUES_READ = 4 << 20;
    private static final long SEED = 0;

    /** A batch or a row, with the number of values in it. */
    public record Part(long checksum, long values) {
        public static Part of(List<? extends NDArray> data, List<? extends NDArray> labels) {
            CRC32 sum = new CRC32();
            long values = 0;
            for (NDArray array : Stream.concat(data.stream(), labels.stream()).toList()) {
                sum.update(HostArray.of(array).bytes());
                values += array.size();
            }
            return new Part(sum.getValue(), values);
        }
    }

    /** A pass over training data is never begun for this, since a stream would lose a batch. */
    static <X extends Exception> DataMark of(DataView<X> data, boolean mayBeginAPass)
            throws IOException, X {
        long rows = data.rows();
        if (rows >= 0) {
            return upTo(rows, data);
        }
        return new DataMark(rows, 0, mayBeginAPass ? ofFirstBatch(data, SEED) : 0, UNREAD);
    }

    static <X extends Exception> DataMark upTo(long rows, DataView<X> data) throws IOException, X {
        CRC32 whole = new CRC32();
        for (NDArray array : data.arrays()) {
            ByteBuffer bytes = HostArray.of(array).bytes().slice();
            long held = Math.max(array.getShape().isScalar() ? 1 : array.size(0), 1);
            whole.update(bytes.limit((int) (bytes.limit() / held * Math.min(rows, held))));
        }
        long sample = 0;
        long values = 0;
        long all = UNREAD;
        long count = Math.min(rows, SAMPLED_ROWS);
        Randomness.Aside aside = Randomness.aside(SEED);
        try (aside) {
            data.seed(SEED);
            for (long i = 0; i < count; i++) {
                Part row = data.markOfRow(i * rows / count);
                sample = 31 * sample + row.checksum() & 0xffffffffL;
                values += row.values();
            }
            boolean isSmall = rows <= MOST_ROWS_READ && values * rows <= count * MOST_VALUES_READ;
            if (isSmall && data.arrays().isEmpty()) {
                all = ofEveryRow(rows, data);
            }
        }
        return new DataMark(rows, whole.getValue(), sample, all);
    }

    private static <X extends Exception> long ofEveryRow(long rows, DataView<X> data)
            throws IOException, X {
        long all = 0;
        for (long i = 0; i < rows; i++) {
            all = 31 * all + data.markOfRow(i).checksum() & 0xffffffffL;
        }
        return all;
    }

    static <X extends Exception> long ofFirstBatch(DataView<X> data, long seed)
            throws IOException, X {
        Randomness.Aside aside = Randomness.aside(seed);
        try (aside) {
            data.seed(seed);
            return data.markOfFirstBatch();
        }
    }

    /** Returns null for the empty list, which stands for no data. */
    static DataMark from(Object stored) {
        long[] parts = ((List<?>) stored).stream().mapToLong(Long.class::cast).toArray();
        return parts.length == 0
                ? null
                : new DataMark(parts[0], parts[1], parts[2], parts.length > 3 ? parts[3] : UNREAD);
    }

    /** Tells whether nothing that both have read differs. */
    boolean isLike(DataMark other) {
        return rows == other.rows
                && inMemory == other.inMemory
                && sample == other.sample
                && (all == other.all || all == UNREAD || other.all == UNREAD);
    }

    /** Tells whether it covers every row. */
    boolean isWhole() {
        return inMemory != 0 || all != UNREAD;
    }

    List<Long> plain() {
        return List.of(rows, inMemory, sample, all);
    }

    /** Says how this differs from what a run had. */
    String changeFrom(DataMark then) {
        if (then.rows != rows && rows >= 0 && then.rows >= 0) {
            return "other data (" + then.rows + " rows, not " + rows + ")";
        }
        return then.inMemory != inMemory
                ? "other data"
                : "other data, or on a split or with noise that setRandomSeed does not fix";
    }
}
