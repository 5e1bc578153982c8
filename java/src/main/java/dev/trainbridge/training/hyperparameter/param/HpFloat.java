package dev.trainbridge.training.hyperparameter.param;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.search.Dimension;
import java.util.List;

/** A real number in a range, spread evenly or evenly in its logarithm. */
public class HpFloat extends Hyperparameter<Float> {
    private final float lower;
    private final float upper;
    private final boolean log;

    public HpFloat(String name, float lower, float upper, boolean log) {
        super(name);
        Settings.check(
                lower <= upper && (lower > 0 || !log),
                "\"" + name + "\" needs lower at most upper, and for a logarithm above 0.");
        this.lower = lower;
        this.upper = upper;
        this.log = log;
    }

    @Override
    public Float random() {
        double share = Randomness.stream().nextDouble();
        return (float)
                (log ? lower * Math.pow(upper / lower, share) : lower + share * (upper - lower));
    }

    @Override
    Dimension dimension() {
        return Dimension.of(
                name, log ? "loguniform" : "uniform", List.of(lower, upper), Number::floatValue);
    }
}
