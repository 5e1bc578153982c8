package dev.trainbridge.internal.fit;

import dev.trainbridge.internal.array.Fingerprint;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;

/** The forward passes that a run has trained on, by which a later fit knows its model again. */
final class ModelMark {
    private static final int MOST = 64;

    private final Set<Long> layers = new LinkedHashSet<>();
    private final Set<Long> numbers = new LinkedHashSet<>();

    /** How a pass compares with those of a run. */
    enum Match {
        SAME,
        /** It has other numbers or Python code in it, or the run's passes were not all alike. */
        UNPROVED,
        OTHER_LAYERS
    }

    /** A checkpoint that has none gives a mark that proves nothing. */
    static ModelMark from(Object stored) {
        ModelMark mark = new ModelMark();
        if (stored instanceof List<?> parts) {
            ((List<?>) parts.get(0)).forEach(each -> mark.layers.add((Long) each));
            ((List<?>) parts.get(1)).forEach(each -> mark.numbers.add((Long) each));
        }
        return mark;
    }

    Match compare(Fingerprint pass) {
        if (layers.size() == 1 && !layers.contains(pass.layers())) {
            return Match.OTHER_LAYERS;
        }
        return numbers.contains(pass.numbers()) ? Match.SAME : Match.UNPROVED;
    }

    void add(Fingerprint pass) {
        if (layers.size() < MOST) {
            layers.add(pass.layers());
        }
        if (numbers.size() < MOST && pass.numbers() != 0) {
            numbers.add(pass.numbers());
        }
    }

    List<List<Long>> plain() {
        return List.of(List.copyOf(layers), List.copyOf(numbers));
    }
}
