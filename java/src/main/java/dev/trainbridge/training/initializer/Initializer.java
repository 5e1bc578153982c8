package dev.trainbridge.training.initializer;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** Draws a parameter's first values. */
public interface Initializer {
    Initializer ZEROS = (manager, shape, dataType) -> manager.zeros(shape, dataType);
    Initializer ONES = (manager, shape, dataType) -> manager.ones(shape, dataType);

    NDArray initialize(NDManager manager, Shape shape, DataType dataType);
}
