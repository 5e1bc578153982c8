package dev.trainbridge.ndarray.types;

import java.util.Locale;

/** The type of an array's elements. */
public enum DataType {
    FLOAT32(4),
    FLOAT64(8),
    UINT8(1),
    INT32(4),
    INT8(1),
    INT64(8),
    BOOLEAN(1);

    private final int bytes;

    DataType(int bytes) {
        this.bytes = bytes;
    }

    public int getNumOfBytes() {
        return bytes;
    }

    public boolean isFloating() {
        return this == FLOAT32 || this == FLOAT64;
    }

    public boolean isInteger() {
        return !isFloating() && !isBoolean();
    }

    public boolean isBoolean() {
        return this == BOOLEAN;
    }

    @Override
    public String toString() {
        return name().toLowerCase(Locale.ROOT);
    }
}
