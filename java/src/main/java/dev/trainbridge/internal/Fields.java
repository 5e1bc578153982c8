package dev.trainbridge.internal;

import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.LinkedHashMap;
import java.util.Map;

/** Reads what a loss, an evaluator or a data set holds, for which DJL's API has no getters. */
public final class Fields {
    private Fields() {}

    /** Returns the values that are not null, of the instance fields that may be read. */
    public static Map<Field, Object> of(Object owner) {
        Map<Field, Object> found = new LinkedHashMap<>();
        for (Class<?> kind = owner.getClass(); kind != null; kind = kind.getSuperclass()) {
            for (Field field : kind.getDeclaredFields()) {
                if (!Modifier.isStatic(field.getModifiers()) && field.trySetAccessible()) {
                    found.compute(field, (key, none) -> valueOf(field, owner));
                }
            }
        }
        return found;
    }

    static void set(Field field, Object owner, Object value) {
        try {
            field.set(owner, value);
        } catch (IllegalAccessException e) {
            throw new IllegalStateException(e);
        }
    }

    static Object valueOf(Field field, Object owner) {
        try {
            return field.get(owner);
        } catch (IllegalAccessException e) {
            throw new IllegalStateException(e);
        }
    }
}
