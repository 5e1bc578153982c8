package dev.trainbridge.nn.norm;

import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;

/**
 * In training, zeroes a share of the values and scales the rest up. Each device has its own masks.
 */
public class Dropout extends AbstractBlock {
    private final float rate;

    Dropout(float rate) {
        super((byte) 2);
        this.rate = Elementwise.dropoutRate(rate);
    }

    public static Builder builder() {
        return new Builder();
    }

    public static NDList dropout(NDArray input) {
        return dropout(input, 0.5f);
    }

    public static NDList dropout(NDArray input, float rate) {
        return dropout(input, rate, true);
    }

    public static NDList dropout(NDArray input, float rate, boolean training) {
        return new NDList(Elementwise.dropout(input, rate, training));
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return dropout(inputs.singletonOrThrow(), rate, training);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputShapes) {
        return inputShapes;
    }

    /** Builds a {@link Dropout}, whose rate is 0.5 by default. */
    public static final class Builder {
        private float rate = 0.5f;

        Builder() {}

        public Builder optRate(float rate) {
            this.rate = rate;
            return this;
        }

        public Dropout build() {
            return new Dropout(rate);
        }
    }
}
