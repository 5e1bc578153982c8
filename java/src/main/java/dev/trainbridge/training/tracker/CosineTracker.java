package dev.trainbridge.training.tracker;

import dev.trainbridge.internal.Settings;

/**
 * Half a cosine wave from the base value down to a final one, which is 0.01 by default. Immutable.
 */
public class CosineTracker implements Tracker {
    private final float baseValue;
    private final float finalValue;
    private final long maxUpdates;

    public CosineTracker(Builder builder) {
        baseValue = builder.baseValue;
        finalValue = builder.finalValue;
        maxUpdates = Settings.positive("setMaxUpdates", builder.maxUpdates);
        Settings.check(
                baseValue > finalValue,
                "The base value "
                        + baseValue
                        + " is not above the final one, "
                        + finalValue
                        + ". Call optFinalValue.");
    }

    public static Builder builder() {
        return new Builder();
    }

    @Override
    public float getNewValue(int numUpdate) {
        double angle = Math.PI * Math.min(numUpdate, maxUpdates) / maxUpdates;
        return (float) (finalValue + (baseValue - finalValue) * (1 + Math.cos(angle)) / 2);
    }

    /** Builds a {@link CosineTracker}. */
    public static final class Builder {
        private float baseValue;
        private float finalValue = 0.01f;
        private int maxUpdates;

        private Builder() {}

        public Builder setBaseValue(float baseValue) {
            this.baseValue = baseValue;
            return this;
        }

        public Builder optFinalValue(float finalValue) {
            this.finalValue = finalValue;
            return this;
        }

        public Builder setMaxUpdates(int maxUpdates) {
            this.maxUpdates = maxUpdates;
            return this;
        }

        public CosineTracker build() {
            return new CosineTracker(this);
        }
    }
}
