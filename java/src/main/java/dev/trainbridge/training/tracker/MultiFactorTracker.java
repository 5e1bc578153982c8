package dev.trainbridge.training.tracker;

import dev.trainbridge.internal.Settings;

/** A rate that is multiplied by a factor after each of some updates. Immutable. */
public class MultiFactorTracker implements Tracker {
    private final float baseValue;
    private final int[] steps;
    private final float factor;

    public MultiFactorTracker(Builder builder) {
        baseValue = builder.baseValue;
        steps = Settings.required("setSteps", builder.steps);
        factor = builder.factor;
    }

    public static Builder builder() {
        return new Builder();
    }

    @Override
    public float getNewValue(int numUpdate) {
        float value = baseValue;
        for (int step : steps) {
            value *= numUpdate > step ? factor : 1;
        }
        return value;
    }

    /** Builds a {@link MultiFactorTracker}. */
    public static final class Builder {
        private float baseValue;
        private int[] steps;
        private float factor = 1;

        private Builder() {}

        public Builder setBaseValue(float baseValue) {
            this.baseValue = baseValue;
            return this;
        }

        /** Sets the last update at each rate. */
        public Builder setSteps(int[] steps) {
            this.steps = steps.clone();
            return this;
        }

        public Builder optFactor(float factor) {
            this.factor = factor;
            return this;
        }

        public MultiFactorTracker build() {
            return new MultiFactorTracker(this);
        }
    }
}
