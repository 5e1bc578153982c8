package dev.trainbridge.training.hyperparameter.param;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.search.Dimension;
import java.util.List;

/** A whole number from {@code lower} up to, but not including, {@code upper}. */
public class HpInt extends Hyperparameter<Integer> {
    private final int lower;
    private final int upper;

    public HpInt(String name, int lower, int upper) {
        super(name);
        Settings.check(lower < upper, "\"" + name + "\" has no values. Put upper above lower.");
        this.lower = lower;
        this.upper = upper;
    }

    @Override
    public Integer random() {
        return Randomness.stream().nextInt(lower, upper);
    }

    @Override
    Dimension dimension() {
        return Dimension.of(name, "randint", List.of(lower, upper), Number::intValue);
    }
}
