package dev.trainbridge.training.tracker;

import dev.trainbridge.internal.Settings;

/** Some updates at a low rate, and then another schedule from its start. */
public final class WarmUpTracker implements Tracker {
    private final Tracker main;
    private final int steps;
    private final float beginValue;
    private final float endValue;

    /** Whether the rate climbs to the main schedule's first value, or stays where it began. */
    public enum Mode {
        LINEAR,
        CONSTANT
    }

    private WarmUpTracker(Builder builder) {
        main = Settings.required("setMainTracker", builder.main);
        steps = builder.steps;
        beginValue = builder.beginValue;
        endValue = builder.mode == Mode.LINEAR ? main.getNewValue(0) : beginValue;
    }

    public static Builder builder() {
        return new Builder();
    }

    @Override
    public float getNewValue(int numUpdate) {
        return numUpdate >= steps
                ? main.getNewValue(numUpdate - steps)
                : beginValue + (endValue - beginValue) * numUpdate / steps;
    }

    /** Builds a {@link WarmUpTracker}. */
    public static final class Builder {
        private Tracker main;
        private int steps;
        private float beginValue;
        private Mode mode = Mode.LINEAR;

        private Builder() {}

        public Builder setMainTracker(Tracker main) {
            this.main = main;
            return this;
        }

        public Builder optWarmUpSteps(int steps) {
            this.steps = steps;
            return this;
        }

        public Builder optWarmUpBeginValue(float beginValue) {
            this.beginValue = beginValue;
            return this;
        }

        public Builder optWarmUpMode(Mode mode) {
            this.mode = mode;
            return this;
        }

        public WarmUpTracker build() {
            return new WarmUpTracker(this);
        }
    }
}
