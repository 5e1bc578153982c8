package dev.trainbridge.internal;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.ObjectOutputStream;
import java.io.UncheckedIOException;
import java.lang.reflect.Array;
import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.Collections;
import java.util.Deque;
import java.util.Hashtable;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Random;
import java.util.Set;
import java.util.Vector;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import java.util.function.Supplier;
import java.util.stream.Stream;

/**
 * The counters and other variables of a loss or a block, so that a call of ours leaves no trace:
 * its fields, those of its parts, and what its lambdas capture. What other threads may be changing
 * meanwhile is left alone, since their work would be undone too.
 */
public final class SavedState {
    private static final int MOST_ELEMENTS = 1 << 14;
    private static final long SCRAMBLER = 0x5DEECE66DL; // As Random.setSeed specifies.

    private final Class<?> family;
    private final Set<Object> seen = Collections.newSetFromMap(new IdentityHashMap<>());
    private final List<BooleanSupplier> undoings = new ArrayList<>();
    // The nearest come first, so that a dataset leaves room for a counter.
    private final Deque<Runnable> waiting = new ArrayDeque<>();
    private int room = MOST_ELEMENTS;

    /** Saves that of some objects, whose parts are those of this class. */
    public SavedState(Stream<?> owners, Class<?> family) {
        this.family = family;
        owners.filter(seen::add).forEach(this::saveFields);
        while (!waiting.isEmpty()) {
            waiting.remove().run();
        }
    }

    /** Puts it back, and tells whether anything had changed. */
    public boolean restore() {
        return !undoings.stream().filter(BooleanSupplier::getAsBoolean).toList().isEmpty();
    }

    private void saveFields(Object owner) {
        for (Class<?> kind = owner.getClass(); kind != null; kind = kind.getSuperclass()) {
            saveDeclared(kind, owner);
            if (seen.add(kind.getNestHost())) {
                saveDeclared(kind.getNestHost(), null);
            }
        }
    }

    private void saveDeclared(Class<?> kind, Object owner) {
        for (Field field : kind.getDeclaredFields()) {
            int modifiers = field.getModifiers();
            boolean isOwn =
                    Modifier.isStatic(modifiers) ? field.getType().isPrimitive() : owner != null;
            if (isOwn && !Modifier.isVolatile(modifiers) && field.trySetAccessible()) {
                if (!Modifier.isFinal(modifiers)) {
                    watch(() -> Fields.valueOf(field, owner), old -> Fields.set(field, owner, old));
                }
                saveLater(Fields.valueOf(field, owner), kind.getNestHost());
            }
        }
    }

    private void saveLater(Object value, Class<?> nest) {
        if (value != null && seen.add(value)) {
            waiting.add(() -> save(value, nest));
        }
    }

    @SuppressWarnings("unchecked") // A holder only gets back what it has held.
    private void save(Object value, Class<?> nest) {
        Class<?> kind = value.getClass();
        if (family.isInstance(value) || kind.isSynthetic()) {
            saveFields(value);
        } else if (kind.isArray()) {
            saveArray(value);
        } else if (value instanceof AtomicInteger number) {
            watch(number::get, number::set);
        } else if (value instanceof AtomicLong number) {
            watch(number::get, number::set);
        } else if (value instanceof AtomicReference<?> holder) {
            watch(holder::get, ((AtomicReference<Object>) holder)::set);
        } else if (value instanceof StringBuilder text) {
            watch(text::length, text::setLength);
        } else if (kind == Random.class) {
            watch(() -> seedOf((Random) value), ((Random) value)::setSeed);
        } else if (isForThreads(kind)) {
            return;
        } else if (isUsers(kind, nest)) {
            if (!isShared(kind) && fits(1)) {
                saveFields(value);
            }
        } else if (value instanceof Collection<?> items && fits(items.size())) {
            watch(() -> new ArrayList<>(items), old -> refill((Collection<Object>) items, old));
            new ArrayList<>(items).forEach(item -> saveLater(item, nest));
        } else if (value instanceof Map<?, ?> map && fits(map.size())) {
            watch(() -> keysAndValues(map), old -> refill((Map<Object, Object>) map, old));
            new ArrayList<>(map.values()).forEach(item -> saveLater(item, nest));
        }
    }

    private void saveArray(Object array) {
        int length = Array.getLength(array);
        if (!fits(length)) {
            return;
        }
        Object old = Array.newInstance(array.getClass().getComponentType(), length);
        System.arraycopy(array, 0, old, 0, length);
        undoings.add(
                () -> {
                    boolean same =
                            array instanceof Object[] items
                                    ? areSame(Arrays.asList((Object[]) old), Arrays.asList(items))
                                    : Objects.deepEquals(old, array);
                    if (!same) {
                        System.arraycopy(old, 0, array, 0, length);
                    }
                    return !same;
                });
    }

    /** Only its serialized form shows a generator's state, just before the closing byte. */
    private static long seedOf(Random random) {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        try (ObjectOutputStream out = new ObjectOutputStream(bytes)) {
            out.writeObject(random);
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
        return ByteBuffer.wrap(bytes.toByteArray()).getLong(bytes.size() - Long.BYTES - 1)
                ^ SCRAMBLER;
    }

    private boolean fits(int elements) {
        boolean fits = elements <= room;
        room -= fits ? elements : 0;
        return fits;
    }

    /** Tells whether a class comes from the same jar or folder as the code that holds it. */
    private static boolean isUsers(Class<?> kind, Class<?> nest) {
        String name = kind.getName();
        boolean isOurs =
                name.startsWith("dev.trainbridge.")
                        && kind.getProtectionDomain() == SavedState.class.getProtectionDomain();
        boolean isDjls = name.startsWith("ai.djl.") || name.startsWith("dev.trainbridge.djl.");
        return !isOurs && !isDjls && kind.getProtectionDomain() == nest.getProtectionDomain();
    }

    private static boolean isForThreads(Class<?> kind) {
        return kind.getName().startsWith("java.util.concurrent.")
                || kind.getName().startsWith("java.util.Collections$Synchronized")
                || List.of(Thread.class, Vector.class, Hashtable.class).contains(kind)
                || kind.getSuperclass() != null && isForThreads(kind.getSuperclass());
    }

    /** Tells whether a class shows that several threads use it, as a loader's does. */
    private static boolean isShared(Class<?> kind) {
        return Stream.of(kind.getDeclaredFields())
                        .filter(field -> !Modifier.isStatic(field.getModifiers()))
                        .anyMatch(
                                field ->
                                        Modifier.isVolatile(field.getModifiers())
                                                || isForThreads(field.getType()))
                || Stream.of(kind.getDeclaredMethods())
                        .anyMatch(method -> Modifier.isSynchronized(method.getModifiers()));
    }

    private static void refill(Collection<Object> items, Collection<?> old) {
        items.clear();
        items.addAll(old);
    }

    private static List<Object> keysAndValues(Map<?, ?> map) {
        List<Object> both = new ArrayList<>();
        map.forEach((key, value) -> Collections.addAll(both, key, value));
        return both;
    }

    private static void refill(Map<Object, Object> map, List<?> keysAndValues) {
        map.clear();
        for (int i = 0; i < keysAndValues.size(); i += 2) {
            map.put(keysAndValues.get(i), keysAndValues.get(i + 1));
        }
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
