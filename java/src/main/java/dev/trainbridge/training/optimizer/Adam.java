package dev.trainbridge.training.optimizer;

/** {@code w -= rate * sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + epsilon)}. */
public final class Adam extends Optimizer {
    private Adam(Builder builder) {
        super(builder, "Adam", builder.rate, builder.settings);
    }

    public static Builder builder() {
        return new Builder();
    }

    /** Builds an {@link Adam}. */
    public static final class Builder extends AdamBuilder<Builder> {
        Builder() {
            super(0);
        }

        public Adam build() {
            return new Adam(this);
        }

        @Override
        protected Builder self() {
            return this;
        }
    }
}
