package dev.trainbridge.training.initializer;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** Values whose bound or deviation is {@code sqrt(magnitude / fan)}. Immutable. */
public class XavierInitializer implements Initializer {
    private final RandomType randomType;
    private final FactorType factorType;
    private final float magnitude;

    /** The distribution. */
    public enum RandomType {
        UNIFORM,
        GAUSSIAN
    }

    /** Which fan counts: the mean of both, the input's or the output's. */
    public enum FactorType {
        AVG,
        IN,
        OUT
    }

    /** Draws uniformly within {@code sqrt(12 / (in + out))}. */
    public XavierInitializer() {
        this(RandomType.UNIFORM, FactorType.AVG, 6);
    }

    public XavierInitializer(RandomType randomType, FactorType factorType, float magnitude) {
        this.randomType = randomType;
        this.factorType = factorType;
        this.magnitude = magnitude;
    }

    @Override
    public NDArray initialize(NDManager manager, Shape shape, DataType dataType) {
        if (shape.dimension() < 2 || shape.size() < 1) {
            throw new IllegalArgumentException(
                    "The shape "
                            + shape
                            + " has no fan in and out. Give XavierInitializer only to weights of"
                            + " two or more axes.");
        }
        double fanIn = shape.size() / shape.get(0);
        double fanOut = shape.size() / shape.get(1);
        double fan =
                switch (factorType) {
                    case IN -> fanIn;
                    case OUT -> fanOut;
                    case AVG -> (fanIn + fanOut) / 2;
                };
        float spread = (float) Math.sqrt(magnitude / fan);
        return randomType == RandomType.UNIFORM
                ? manager.randomUniform(-spread, spread, shape, dataType)
                : manager.randomNormal(0, spread, shape, dataType);
    }
}
