package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.BatchRows;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.List;
import java.util.function.IntFunction;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/** Joins the rows that all the ranks have of a batch. */
final class Rows {
    private Rows() {}

    /** A batch as all the ranks have it, with this rank's own arrays in their places. */
    record Whole(NDList labels, NDList predictions, long rows, boolean leads) {}

    /**
     * Meets the other ranks, each of which calls it once for each batch. The other ranks' arrays
     * are constants, so each rank's backward pass covers its own rows.
     *
     * @param rows this rank's, or 0 if it has no arrays
     * @return null if no rank has rows, or if their arrays cannot be joined
     */
    static Whole gather(
            RemoteTrainer remote,
            int rank,
            NDManager manager,
            NDList labels,
            NDList predictions,
            long rows) {
        NDList own = new NDList(labels).addAll(predictions);
        NDList sent =
                rows == 0
                        ? own
                        : new NDList(own)
                                .addAll(
                                        new NDList(
                                                manager.create(new long[] {rows, labels.size()})));
        List<NDList> ranks = new ArrayList<>();
        int place = 0;
        List<List<Payload>> all =
                remote.gather(sent.stream().map(array -> HostArray.of(array).payload()).toList());
        for (int other = 0; other < all.size(); other++) {
            place = other == rank ? ranks.size() : place;
            NDList arrays =
                    new NDList(
                            all.get(other).stream()
                                    .<NDArray>map(payload -> HostArray.adopt(manager, payload))
                                    .toList());
            if (!arrays.isEmpty()) {
                ranks.add(other == rank ? sent : arrays);
            }
        }
        if (ranks.stream().map(NDList::size).distinct().count() != 1) {
            return null;
        }
        int count = ranks.get(0).size() - 1;
        long[] counts = ranks.stream().mapToLong(arrays -> arrays.get(count).getLong(0)).toArray();
        NDList joined = new NDList();
        for (int i = 0; i < count; i++) {
            int column = i;
            NDList parts = new NDList(ranks.stream().map(arrays -> arrays.get(column)).toList());
            int axis = axisOfRows(parts, counts);
            if (axis < 0) {
                return null;
            }
            joined.add(NDArrays.concat(parts, axis));
            joined.get(i).setName(rows == 0 ? null : own.get(i).getName());
        }
        int labelCount = ranks.get(0).get(count).getInt(1);
        return new Whole(
                joined.subNDList(0, labelCount),
                joined.subNDList(labelCount),
                LongStream.of(counts).sum(),
                place == 0);
    }

    /** Returns the first axis that is the same multiple of the rows in every part, or -1. */
    private static int axisOfRows(NDList parts, long[] rows) {
        Shape first = parts.head().getShape();
        for (int axis : BatchRows.candidates(first, rows[0]).toArray()) {
            long each = first.get(axis) / rows[0];
            IntFunction<Shape> expected = i -> Shape.update(first, axis, each * rows[i]);
            if (IntStream.range(0, rows.length)
                    .allMatch(i -> parts.get(i).getShape().equals(expected.apply(i)))) {
                return axis;
            }
        }
        return -1;
    }
}
