package dev.trainbridge.training.initializer;

import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Iterator;
import java.util.stream.DoubleStream;

/** Normal values within two deviations of zero. The deviation is 0.01 by default. Immutable. */
public class TruncatedNormalInitializer implements Initializer {
    private final float sigma;

    public TruncatedNormalInitializer() {
        this(0.01f);
    }

    public TruncatedNormalInitializer(float sigma) {
        this.sigma = sigma;
    }

    @Override
    public NDArray initialize(NDManager manager, Shape shape, DataType dataType) {
        Iterator<Double> draws =
                DoubleStream.generate(Randomness.stream()::nextGaussian)
                        .filter(x -> Math.abs(x) < 2)
                        .iterator();
        return Creation.computed(manager, shape, dataType, i -> sigma * draws.next());
    }
}
