package dev.trainbridge.internal;

import java.lang.reflect.Array;
import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import java.util.function.Supplier;
import java.util.stream.Stream;

/**
 * The counters and other variables of a loss or a block, so that a call of ours leaves no trace:
 * its fields, those of its parts, what its lambdas capture, and static fields beside its code.
 */
public final class SavedState {
    private static final int MOST_ELEMENTS = 1 << 12;

    private final Class<?> family;
    private final Set<Object> seen = Collections.newSetFromMap(new IdentityHashMap<>());
    private final List<BooleanSupplier> undoings = new ArrayList<>();

    /** Saves that of some objects, whose parts are those of this class. */
    public SavedState(Stream<?> owners, Class<?> family) {
        this.family = family;
        owners.forEach(this::saveFields);
    }

    /** Puts it back, and tells whether anything had changed. */
    public boolean restore() {
        return !undoings.stream().filter(BooleanSupplier::getAsBoolean).toList().isEmpty();
    }

    private void saveFields(Object owner) {
        if (seen.add(owner)) {
            for (Class<?> kind = owner.getClass(); kind != null; kind = kind.getSuperclass()) {
                saveDeclared(kind, owner);
                if (seen.add(kind.getNestHost())) {
                    saveDeclared(kind.getNestHost(), null);
                }
            }
        }
    }

    private void saveDeclared(Class<?> kind, Object owner) {
        for (Field field : kind.getDeclaredFields()) {
            int modifiers = field.getModifiers();
            if ((owner != null || Modifier.isStatic(modifiers)) && field.trySetAccessible()) {
                if (!Modifier.isFinal(modifiers)) {
                    watch(() -> Fields.valueOf(field, owner), old -> Fields.set(field, owner, old));
                }
                save(Fields.valueOf(field, owner), kind.getNestHost());
            }
        }
    }

    @SuppressWarnings("unchecked") // A holder only gets back what it has held.
    private void save(Object value, Class<?> nest) {
        if (value == null) {
            return;
        }
        Class<?> kind = value.getClass();
        if (family.isInstance(value) || kind.isSynthetic() || kind.getNestHost() == nest) {
            saveFields(value);
        } else if (!seen.add(value)) {
            return;
        } else if (kind.isArray() && Array.getLength(value) <= MOST_ELEMENTS) {
            for (int i = 0; i < Array.getLength(value); i++) {
                int index = i;
                watch(() -> Array.get(value, index), old -> Array.set(value, index, old));
            }
        } else if (value instanceof AtomicInteger number) {
            watch(number::get, number::set);
        } else if (value instanceof AtomicLong number) {
            watch(number::get, number::set);
        } else if (value instanceof AtomicReference<?> holder) {
            watch(holder::get, ((AtomicReference<Object>) holder)::set);
        } else if (value instanceof Collection<?> items && items.size() <= MOST_ELEMENTS) {
            watch(() -> new ArrayList<>(items), old -> refill((Collection<Object>) items, old));
            new ArrayList<>(items).forEach(item -> save(item, nest));
        } else if (value instanceof Map<?, ?> map && map.size() <= MOST_ELEMENTS) {
            for (Map.Entry<?, ?> entry : new ArrayList<>(map.entrySet())) {
                watch(entry::getValue, ((Map.Entry<?, Object>) entry)::setValue);
                save(entry.getValue(), nest);
            }
        }
    }

    private static void refill(Collection<Object> items, Collection<?> old) {
        items.clear();
        items.addAll(old);
    }

    private <T> void watch(Supplier<T> get, Consumer<T> set) {
        T old = get.get();
        undoings.add(
                () -> {
                    boolean hasChanged = !areSame(old, get.get());
                    if (hasChanged) {
                        set.accept(old);
                    }
                    return hasChanged;
                });
    }

    /** To compare arrays of the library by equals would compute them. */
    private static boolean areSame(Object a, Object b) {
        if (a instanceof List<?> ours && b instanceof List<?> theirs && a != b) {
            boolean same = ours.size() == theirs.size();
            for (int i = 0; same && i < ours.size(); i++) {
                same = areSame(ours.get(i), theirs.get(i));
            }
            return same;
        }
        boolean isBoxed = a instanceof Number || a instanceof Boolean || a instanceof Character;
        return isBoxed ? Objects.equals(a, b) : a == b;
    }
}
