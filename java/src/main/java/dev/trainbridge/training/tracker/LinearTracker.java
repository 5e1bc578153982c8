package dev.trainbridge.training.tracker;

import dev.trainbridge.internal.Settings;

/** {@code base + slope * update}, until an update or the one nearest to a bound. Immutable. */
public class LinearTracker implements Tracker {
    private final float baseValue;
    private final float slope;
    private final int lastChange;

    public LinearTracker(Builder builder) {
        baseValue = builder.baseValue;
        slope = builder.slope;
        Float bound = slope > 0 ? builder.max : builder.min;
        int atBound = bound == null ? Integer.MAX_VALUE : Math.round((bound - baseValue) / slope);
        Settings.check(
                atBound >= 0 && (slope > 0 ? builder.min : builder.max) == null,
                "The slope never reaches the bound. Use optMaxValue above the base for a rising"
                        + " one, and optMinValue below it for a falling one.");
        lastChange = Math.min(builder.maxUpdates, atBound);
    }

    public static Builder builder() {
        return new Builder();
    }

    @Override
    public float getNewValue(int numUpdate) {
        // A schedule that ends at zero can round to just below it.
        return Math.max(0, baseValue + slope * Math.min(numUpdate, lastChange));
    }

    /** Builds a {@link LinearTracker}. */
    public static final class Builder {
        private float baseValue;
        private float slope;
        private Float min;
        private Float max;
        private int maxUpdates = Integer.MAX_VALUE;

        private Builder() {}

        public Builder setBaseValue(float baseValue) {
            this.baseValue = baseValue;
            return this;
        }

        public Builder optSlope(float slope) {
            this.slope = slope;
            return this;
        }

        public Builder optMinValue(float min) {
            this.min = min;
            return this;
        }

        public Builder optMaxValue(float max) {
            this.max = max;
            return this;
        }

        public Builder optMaxUpdates(int maxUpdates) {
            this.maxUpdates = maxUpdates;
            return this;
        }

        public LinearTracker build() {
            return new LinearTracker(this);
        }
    }
}
