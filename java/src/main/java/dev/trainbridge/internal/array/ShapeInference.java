package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.function.Function;
import java.util.function.UnaryOperator;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/** Finds shapes by recording code on zeros, which computes only the values that it reads. */
public final class ShapeInference {
    private ShapeInference() {}

    /** Returns the shapes that a function gives for zeros. An unknown size is taken for 1. */
    public static Shape[] outputShapes(Function<Function<Shape[], NDList>, NDList> function) {
        Recording recording = Recording.open(Recording.Purpose.LOOKING, null);
        try (recording;
                NDManager scratch = NDManager.newBaseManager()) {
            UnaryOperator<Shape> known =
                    shape -> new Shape(LongStream.of(shape.getShape()).map(Math::abs).toArray());
            Function<Shape, NDArray> zeros = shape -> zeros(scratch, shape, DataType.FLOAT32);
            return function.apply(
                            shapes -> new NDList(Stream.of(shapes).map(known).map(zeros).toList()))
                    .getShapes();
        }
    }

    /** Returns zeros that take no memory until they are read. */
    public static NDArray zeros(NDManager manager, Shape shape, DataType type) {
        return manager.zeros(new Shape(), type).broadcast(shape);
    }
}
