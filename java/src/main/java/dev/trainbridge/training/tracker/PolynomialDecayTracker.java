package dev.trainbridge.training.tracker;

import dev.trainbridge.internal.Settings;

/** {@code end + (base - end) * (1 - update / steps)^power}, and then the end value. Immutable. */
public class PolynomialDecayTracker implements Tracker {
    private final float baseValue;
    private final float endValue;
    private final double steps;
    private final float power;

    public PolynomialDecayTracker(Builder builder) {
        baseValue = builder.baseValue;
        endValue = Settings.required("setEndLearningRate", builder.endValue);
        steps = Settings.positive("setDecaySteps", builder.steps);
        power = builder.power;
    }

    public static Builder builder() {
        return new Builder();
    }

    @Override
    public float getNewValue(int numUpdate) {
        return (float)
                (endValue
                        + (baseValue - endValue)
                                * Math.pow(Math.max(0, 1 - numUpdate / steps), power));
    }

    /** Builds a {@link PolynomialDecayTracker}. */
    public static final class Builder {
        private float baseValue;
        private Float endValue;
        private int steps;
        private float power = 1;

        private Builder() {}

        public Builder setBaseValue(float baseValue) {
            this.baseValue = baseValue;
            return this;
        }

        public Builder setEndLearningRate(float endValue) {
            this.endValue = endValue;
            return this;
        }

        public Builder setDecaySteps(int steps) {
            this.steps = steps;
            return this;
        }

        public Builder optPower(float power) {
            this.power = power;
            return this;
        }

        public PolynomialDecayTracker build() {
            return new PolynomialDecayTracker(this);
        }
    }
}
