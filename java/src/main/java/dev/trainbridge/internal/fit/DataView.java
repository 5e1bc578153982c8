package dev.trainbridge.internal.fit;

import dev.trainbridge.ndarray.NDArray;
import java.io.IOException;
import java.util.List;

/** A data set, ours or DJL's, as far as it can be read to tell it from another. */
public interface DataView<X extends Exception> {
    Object dataset();

    /** Prepares it, and returns its number of rows, or -1 if it has no random access. */
    long rows() throws IOException, X;

    /** Returns the arrays of an ArrayDataset, and none for any other. */
    List<NDArray> arrays();

    /** Reads one row, after its transforms. */
    DataMark.Part markOfRow(long index) throws IOException, X;

    /** Begins a pass, and returns the checksum of its first batch. */
    long markOfFirstBatch() throws IOException, X;

    /** Seeds the generators of this data set's library, other than ours. */
    default void seed(long seed) {}
}
