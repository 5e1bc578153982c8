package dev.trainbridge.ndarray.index;

import dev.trainbridge.internal.ops.Index;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.ndarray.NDArray;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/**
 * A selection of an array's elements, such as {@code ":, -1"} or {@code "..., 1:{}"}. Not
 * thread-safe.
 */
public class NDIndex {
    static {
        Access.ENTRIES.grant(index -> index.entries);
    }

    private final Index entries = new Index();

    public NDIndex() {}

    /**
     * Reads NumPy's notation. Each {} takes the next argument: a number, or an array of positions.
     */
    public NDIndex(String indices, Object... args) {
        entries.parse(indices, args);
    }

    public NDIndex(long... indices) {
        LongStream.of(indices).forEach(entries::fix);
    }

    /** Makes an index of a range along one axis. */
    public static NDIndex sliceAxis(int axis, long min, long max) {
        return new NDIndex().addAllDim(axis).addSliceDim(min, max);
    }

    public final NDIndex addIndices(String indices, Object... args) {
        entries.parse(indices, args);
        return this;
    }

    public final NDIndex addIndices(long... indices) {
        LongStream.of(indices).forEach(entries::fix);
        return this;
    }

    public NDIndex addAllDim() {
        return addAllDim(1);
    }

    public NDIndex addAllDim(int count) {
        IntStream.range(0, count).forEach(axis -> entries.slice(null, null, 1));
        return this;
    }

    public NDIndex addEllipseDim() {
        entries.ellipsis();
        return this;
    }

    public NDIndex addSliceDim(long min, long max) {
        return addSliceDim(min, max, 1);
    }

    public NDIndex addSliceDim(long min, long max, long step) {
        entries.slice(min, max, step);
        return this;
    }

    /** Chooses along this axis for each position on the others. The axis stays, with size 1. */
    public NDIndex addPickDim(NDArray index) {
        entries.pick(index);
        return this;
    }

    /** Keeps the elements where a host mask is true. */
    public NDIndex addBooleanIndex(NDArray index) {
        entries.take(index);
        return this;
    }
}
