package dev.trainbridge.internal.remote;

/** A sum and its weight. A weight of NaN asks for the plain sum. */
public record Total(double sum, double weight) {
    /** The total of no rows. */
    public static final Total NONE = new Total(0, 0);

    /** Adds another total, {@code sign} times. */
    public Total plus(Total other, int sign) {
        return new Total(sum + sign * other.sum, weight + sign * other.weight);
    }

    /** Returns the mean, which is NaN for no rows. */
    public float value() {
        return (float) (Double.isNaN(weight) ? sum : sum / weight);
    }
}
