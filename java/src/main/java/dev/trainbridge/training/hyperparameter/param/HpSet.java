package dev.trainbridge.training.hyperparameter.param;

import dev.trainbridge.internal.search.Dimension;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;

/** Hyperparameters by name. A set may hold other sets. */
public final class HpSet extends Hyperparameter<HpSet> {
    private final Map<String, Hyperparameter<?>> members = new LinkedHashMap<>();

    public HpSet(String name) {
        super(name);
    }

    public HpSet(String name, List<Hyperparameter<?>> hyperParams) {
        super(name);
        hyperParams.forEach(this::add);
    }

    public void add(Hyperparameter<?> hparam) {
        members.put(hparam.getName(), hparam);
    }

    /** Returns the member of this name, or null. */
    public Hyperparameter<?> getHParam(String name) {
        return members.get(name);
    }

    @Override
    public HpSet random() {
        return valued(Hyperparameter::random);
    }

    @Override
    public String toString() {
        return name + members.values();
    }

    @Override
    Dimension dimension() {
        Map<String, Object> entries = new LinkedHashMap<>();
        for (Hyperparameter<?> member : members.values()) {
            member.dimension()
                    .entries()
                    .forEach((key, entry) -> entries.put(name + "/" + key, entry));
        }
        return new Dimension(
                entries,
                sampled ->
                        valued(
                                member ->
                                        member.dimension()
                                                .value()
                                                .apply(key -> sampled.apply(name + "/" + key))));
    }

    private HpSet valued(Function<Hyperparameter<?>, Object> valueOf) {
        HpSet values = new HpSet(name);
        members.forEach((key, member) -> values.add(new HpVal<>(key, valueOf.apply(member))));
        return values;
    }
}
