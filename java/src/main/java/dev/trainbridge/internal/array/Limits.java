package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** How large an array on the host may be. */
public final class Limits {
    private Limits() {}

    /** Returns the bytes of an array, or throws if Java cannot hold it. */
    public static int requireFit(Shape shape, DataType type) {
        for (int axis = 0; axis < shape.dimension(); axis++) {
            if (shape.get(axis) < 0) {
                throw new IllegalArgumentException(
                        "An array cannot have the shape " + shape + ". Give every axis a size.");
            }
        }
        if (bytes(shape, type) > Integer.MAX_VALUE) {
            throw new IllegalArgumentException(
                    "An array of "
                            + type
                            + " "
                            + shape
                            + " is over Java's limit of 2 GiB. Work on fewer rows at a time, and"
                            + " load data in a RandomAccessDataset.");
        }
        return (int) bytes(shape, type);
    }

    /** A double, since the product of the sizes can overflow a long. */
    static double bytes(Shape shape, DataType type) {
        double bytes = type.getNumOfBytes();
        for (int axis = 0; axis < shape.dimension(); axis++) {
            bytes *= shape.get(axis);
        }
        return bytes;
    }
}
