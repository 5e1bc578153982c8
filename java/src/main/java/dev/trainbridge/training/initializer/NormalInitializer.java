package dev.trainbridge.training.initializer;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** Normal values around zero. Immutable. */
public class NormalInitializer implements Initializer {
    private final float sigma;

    /** Uses a deviation of 0.01. */
    public NormalInitializer() {
        this(0.01f);
    }

    public NormalInitializer(float sigma) {
        this.sigma = sigma;
    }

    @Override
    public NDArray initialize(NDManager manager, Shape shape, DataType dataType) {
        return manager.randomNormal(0, sigma, shape, dataType);
    }
}
