package dev.trainbridge.training.initializer;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** Uniform values within a bound of zero, which is 0.07 by default. Immutable. */
public class UniformInitializer implements Initializer {
    private final float scale;

    public UniformInitializer() {
        this(0.07f);
    }

    public UniformInitializer(float scale) {
        this.scale = scale;
    }

    @Override
    public NDArray initialize(NDManager manager, Shape shape, DataType dataType) {
        return manager.randomUniform(-scale, scale, shape, dataType);
    }
}
