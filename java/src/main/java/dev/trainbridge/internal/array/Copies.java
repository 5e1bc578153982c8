package dev.trainbridge.internal.array;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.Objects;

/** Moving rows between host arrays. That takes no arithmetic, so it needs no engine. */
public final class Copies {
    private Copies() {}

    /** Copies an array. */
    public static HostArray duplicate(HostArray array, NDManager manager) {
        return reshaped(array, array.getShape(), manager);
    }

    /** Copies an array's elements, in order, into another shape of the same size. */
    public static HostArray reshaped(HostArray array, Shape shape, NDManager manager) {
        ByteBuffer source = array.bytes();
        HostArray copy = HostArray.allocate(manager, shape, array.getDataType());
        copy.bytes().put(source);
        return copy;
    }

    /** Copies these rows, in this order. */
    public static HostArray rows(HostArray array, long[] rows, NDManager manager) {
        Shape rowShape = array.getShape().slice(1);
        int rowBytes = (int) rowShape.size() * array.getDataType().getNumOfBytes();
        ByteBuffer source = array.bytes();
        HostArray picked =
                HostArray.allocate(
                        manager, new Shape(rows.length).addAll(rowShape), array.getDataType());
        ByteBuffer target = picked.bytes();
        for (int i = 0; i < rows.length; i++) {
            int row = (int) Objects.checkIndex(rows[i], array.getShape().head());
            target.put(i * rowBytes, source, row * rowBytes, rowBytes);
        }
        picked.setName(array.getName());
        return picked;
    }

    /** Copies one row, without the first axis. */
    public static HostArray row(HostArray array, long row, NDManager manager) {
        try (HostArray picked = rows(array, new long[] {row}, manager)) {
            HostArray bare = reshaped(picked, array.getShape().slice(1), manager);
            bare.setName(array.getName());
            return bare;
        }
    }

    /** Copies arrays of one shape and type into the rows of a new one. */
    public static HostArray stack(List<NDArray> rows, NDManager manager) {
        NDArray first = rows.get(0);
        for (NDArray row : rows) {
            if (!row.getShape().equals(first.getShape())
                    || row.getDataType() != first.getDataType()) {
                throw new DataException(
                        "Rows of "
                                + first.getDataType()
                                + " "
                                + first.getShape()
                                + " and "
                                + row.getDataType()
                                + " "
                                + row.getShape()
                                + " cannot be stacked. Pad, resize or convert them to one shape and"
                                + " type.");
            }
        }
        Transfer.bringHome(rows.stream().map(row -> HostArray.of(row).node()).toList());
        HostArray stacked =
                HostArray.allocate(
                        manager,
                        new Shape(rows.size()).addAll(first.getShape()),
                        first.getDataType());
        ByteBuffer target = stacked.bytes();
        rows.forEach(row -> target.put(HostArray.of(row).bytes()));
        stacked.setName(first.getName());
        return stacked;
    }

    /** Copies values that belong to no array. */
    public static HostArray of(Payload values, NDManager manager) {
        HostArray copy = HostArray.allocate(manager, values.shape(), values.type());
        ByteBuffer target = copy.bytes();
        target.put(0, values.buffer(), 0, target.limit());
        return copy;
    }
}
