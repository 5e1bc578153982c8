package dev.trainbridge.training.hyperparameter.param;

import dev.trainbridge.internal.search.Dimension;
import dev.trainbridge.internal.training.Access;

/** A named setting to search over. Only the kinds in this package can be searched. */
public abstract class Hyperparameter<T> {
    protected String name;

    static {
        Access.DIMENSION.grant(Hyperparameter::dimension);
    }

    Hyperparameter(String name) {
        this.name = name;
    }

    public String getName() {
        return name;
    }

    /** Draws a value. In the set that a trial is given, it returns that trial's value. */
    public abstract T random();

    abstract Dimension dimension();
}
