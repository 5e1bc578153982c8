package dev.trainbridge.internal.session;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Arrays;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** Where a batch has its rows. */
public final class BatchRows {
    private BatchRows() {}

    /** Returns the number of rows, on which all the arrays must agree. */
    public static long of(NDList data, NDList labels) {
        NDList arrays = new NDList(data).addAll(labels);
        boolean lacksRows = data.isEmpty();
        boolean disagrees = false;
        for (NDArray array : arrays) {
            lacksRows |= array.getShape().isScalar();
            disagrees |= !lacksRows && array.getShape().head() != data.head().getShape().head();
        }
        if (lacksRows) {
            throw new DataException(
                    "A batch needs data, and each of its arrays a first axis of rows. It has "
                            + Arrays.toString(arrays.getShapes())
                            + ".");
        }
        long rows = data.head().getShape().head();
        if (disagrees) {
            String found =
                    IntStream.range(0, arrays.size())
                            .mapToObj(
                                    i ->
                                            (i < data.size() ? "x[" + i : "y[" + (i - data.size()))
                                                    + "] has "
                                                    + arrays.get(i).size(0))
                            .collect(Collectors.joining(", "));
            throw new DataException(
                    "The arrays disagree on the number of rows: "
                            + found
                            + ". Give each one row per example along its first axis.");
        }
        if (rows == 0) {
            throw new DataException("The batch is empty: it has 0 rows. Pass at least one row.");
        }
        return rows;
    }

    /**
     * Returns the axes that are as long as the rows are many, and then those that are a multiple.
     */
    public static IntStream candidates(Shape shape, long rows) {
        return IntStream.concat(
                IntStream.range(0, shape.dimension()).filter(axis -> shape.get(axis) == rows),
                IntStream.range(0, shape.dimension()).filter(axis -> shape.get(axis) % rows == 0));
    }
}
