package dev.trainbridge.internal.data;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;

/** Checks on the host arrays that image transforms take. They run in Java, beside the training. */
public final class Pixels {
    private Pixels() {}

    /** Returns the shape of one image, or of each in a batch. */
    public static Shape imageShape(NDArray array, String layout) {
        Shape shape = array.getShape();
        if (shape.dimension() != 3 && shape.dimension() != 4) {
            throw new DataException(
                    "An array of shape "
                            + shape
                            + " is not an image. This transform takes "
                            + layout
                            + "; check the pipeline's order.");
        }
        return shape.slice(-3);
    }
}
