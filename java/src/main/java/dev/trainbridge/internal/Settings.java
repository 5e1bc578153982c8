package dev.trainbridge.internal;

/** Checks on what builders are given. */
public final class Settings {
    private Settings() {}

    /** Returns a count that must be at least 1. */
    public static long positive(String setter, long value) {
        if (value < 1) {
            throw new IllegalArgumentException(
                    "Call " + setter + " with a number of at least 1. It has " + value + ".");
        }
        return value;
    }

    /** Returns a setting that has no default. */
    public static <T> T required(String setter, T value) {
        if (value == null) {
            throw new IllegalArgumentException("Call " + setter + " before build.");
        }
        return value;
    }

    /** Returns a system property that is true or false. */
    public static boolean isOn(String property, boolean byDefault) {
        String value = System.getProperty(property, String.valueOf(byDefault));
        check(
                value.equals("true") || value.equals("false"),
                "The property " + property + " is \"" + value + "\". Set it to true or false.");
        return value.equals("true");
    }

    /** Refuses settings that contradict each other. */
    public static void check(boolean consistent, String complaint) {
        if (!consistent) {
            throw new IllegalArgumentException(complaint);
        }
    }
}
