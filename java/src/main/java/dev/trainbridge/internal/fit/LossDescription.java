package dev.trainbridge.internal.fit;

import dev.trainbridge.internal.Fields;
import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.Collection;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.stream.Collectors;

/** A loss's class and numbers, in plain values that a later process can compare. */
final class LossDescription {
    private static final String NAME = "class";

    private LossDescription() {}

    static Map<String, String> of(Object loss) {
        Map<String, String> found = new HashMap<>();
        Class<?> kind = loss.getClass();
        found.put(NAME, kind.isAnonymousClass() ? "an anonymous class" : kind.getSimpleName());
        Fields.of(loss)
                .forEach(
                        (field, value) -> {
                            if (field.getType().isPrimitive() && isASetting(field)) {
                                found.put(field.getName().replace("val$", ""), value.toString());
                            } else if (field.getName().equals("components")
                                    && value instanceof Collection<?> parts) {
                                found.put(field.getName(), namesOf(parts));
                                addParts(parts, found);
                            }
                        });
        return found;
    }

    /** A key on one side alone is no change, since a library's next version may bring new ones. */
    static Optional<String> change(Map<?, ?> then, Map<String, String> now) {
        if (!now.get(NAME).equals(then.get(NAME))) {
            return Optional.of("was " + then.get(NAME) + ", and is " + now.get(NAME));
        }
        return now.keySet().stream()
                .filter(key -> then.containsKey(key) && !then.get(key).equals(now.get(key)))
                .map(key -> "had " + key + "=" + then.get(key) + ", not " + now.get(key))
                .findFirst();
    }

    /** A user's field that is not final may be a counter, or be annealed. */
    private static boolean isASetting(Field field) {
        return Modifier.isFinal(field.getModifiers())
                || field.getDeclaringClass().getName().startsWith("ai.djl.");
    }

    private static void addParts(Collection<?> parts, Map<String, String> found) {
        int number = 0;
        for (Object part : parts) {
            String prefix = "part " + ++number + "'s ";
            of(part).forEach((key, value) -> found.put(prefix + key, value));
        }
    }

    private static String namesOf(Collection<?> parts) {
        return parts.stream().map(part -> of(part).get(NAME)).collect(Collectors.joining("+"));
    }
}
