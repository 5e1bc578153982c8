package dev.trainbridge.internal.search;

import java.util.List;
import java.util.Map;
import java.util.function.Function;

/**
 * A hyperparameter as Python searches it.
 *
 * @param entries its part of the search space, in NNI's form
 * @param value makes its value from the numbers that were drawn for those entries, by their names
 */
public record Dimension(Map<String, ?> entries, Function<Function<String, Number>, Object> value) {
    /** Makes a dimension of one entry. */
    public static Dimension of(
            String name, String type, List<?> values, Function<Number, Object> reader) {
        return new Dimension(
                Map.of(name, Map.of("_type", type, "_value", values)),
                sampled -> reader.apply(sampled.apply(name)));
    }
}
