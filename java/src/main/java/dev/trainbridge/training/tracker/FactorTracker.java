package dev.trainbridge.training.tracker;

import dev.trainbridge.internal.Settings;

/** {@code base * factor^update}, until an update or the one nearest to a least value. Immutable. */
public class FactorTracker implements Tracker {
    private final float baseValue;
    private final float factor;
    private final long lastChange;

    public FactorTracker(Builder builder) {
        baseValue = builder.baseValue;
        factor = Settings.required("setFactor", builder.factor);
        Settings.check(
                builder.min == null || builder.min < baseValue && factor < 1,
                "optMinValue needs a greater base value and a factor below 1.");
        long atMin =
                builder.min == null
                        ? Long.MAX_VALUE
                        : Math.round(Math.log(builder.min / baseValue) / Math.log(factor));
        lastChange = Math.min(builder.maxUpdates, atMin);
    }

    public static Builder builder() {
        return new Builder();
    }

    @Override
    public float getNewValue(int numUpdate) {
        return (float) (baseValue * Math.pow(factor, Math.min(numUpdate, lastChange)));
    }

    /** Builds a {@link FactorTracker}. */
    public static final class Builder {
        private float baseValue;
        private Float factor;
        private Float min;
        private int maxUpdates = Integer.MAX_VALUE;

        private Builder() {}

        public Builder setBaseValue(float baseValue) {
            this.baseValue = baseValue;
            return this;
        }

        public Builder setFactor(float factor) {
            this.factor = factor;
            return this;
        }

        public Builder optMinValue(float min) {
            this.min = min;
            return this;
        }

        public Builder optMaxUpdates(int maxUpdates) {
            this.maxUpdates = maxUpdates;
            return this;
        }

        public FactorTracker build() {
            return new FactorTracker(this);
        }
    }
}
