package dev.trainbridge.training.initializer;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** One value everywhere. Immutable. */
public class ConstantInitializer implements Initializer {
    private final float value;

    public ConstantInitializer(float value) {
        this.value = value;
    }

    @Override
    public NDArray initialize(NDManager manager, Shape shape, DataType dataType) {
        return manager.full(shape, value, dataType);
    }
}
