package dev.trainbridge.training.optimizer;

/** {@link Adam}, with the decay taken from the weights: {@code w -= rate * decay * w}. */
public final class AdamW extends Optimizer {
    private AdamW(Builder builder) {
        super(builder, "AdamW", builder.rate, builder.settings);
    }

    public static Builder builder() {
        return new Builder();
    }

    /** Builds an {@link AdamW}, whose decay is 0.01 by default. */
    public static final class Builder extends AdamBuilder<Builder> {
        Builder() {
            super(0.01f);
        }

        public AdamW build() {
            return new AdamW(this);
        }

        @Override
        protected Builder self() {
            return this;
        }
    }
}
