package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** What host arrays and traced arrays both know. */
public abstract class BaseArray implements NDArray {
    private final Shape shape;
    private final DataType type;
    private String name;

    BaseArray(Shape shape, DataType type) {
        this.shape = shape;
        this.type = type;
    }

    @Override
    public Shape getShape() {
        return shape;
    }

    @Override
    public DataType getDataType() {
        return type;
    }

    @Override
    public String getName() {
        return name;
    }

    @Override
    public void setName(String name) {
        this.name = name;
    }

    String describe() {
        return "ND: " + shape + " " + getDevice() + " " + type;
    }
}
