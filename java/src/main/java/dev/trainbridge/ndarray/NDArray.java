package dev.trainbridge.ndarray;

import dev.trainbridge.Device;
import dev.trainbridge.internal.array.Elementwise;
import dev.trainbridge.internal.array.Reductions;
import dev.trainbridge.internal.array.Shapes;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;

/**
 * An array of numbers. On the host it holds values. Inside a block or a loss it is traced: it has a
 * shape and a type, operations on it are recorded, and reading its values is an error.
 *
 * <p>Operations broadcast as NumPy's do and return new arrays. Any thread may read an array, as
 * long as none closes it meanwhile.
 */
public interface NDArray extends AutoCloseable {
    Shape getShape();

    DataType getDataType();

    NDManager getManager();

    String getName();

    void setName(String name);

    /** Moves the array to another manager. */
    void attach(NDManager manager);

    /**
     * Takes the array from its manager's care, so that it lives until it is closed or unreachable.
     */
    void detach();

    boolean isReleased();

    @Override
    void close();

    /** Returns the host. A trainer copies to each device what it needs. */
    default Device getDevice() {
        return Device.cpu();
    }

    default long size() {
        return getShape().size();
    }

    default long size(int axis) {
        return getShape().get(Shapes.axis(getShape(), axis));
    }

    // Reading values.

    default float[] toFloatArray() {
        FloatBuffer source = Values.bytesOf(this, DataType.FLOAT32).asFloatBuffer();
        float[] values = new float[source.remaining()];
        source.get(values);
        return values;
    }

    default double[] toDoubleArray() {
        DoubleBuffer source = Values.bytesOf(this, DataType.FLOAT64).asDoubleBuffer();
        double[] values = new double[source.remaining()];
        source.get(values);
        return values;
    }

    default int[] toIntArray() {
        IntBuffer source = Values.bytesOf(this, DataType.INT32).asIntBuffer();
        int[] values = new int[source.remaining()];
        source.get(values);
        return values;
    }

    default long[] toLongArray() {
        LongBuffer source = Values.bytesOf(this, DataType.INT64).asLongBuffer();
        long[] values = new long[source.remaining()];
        source.get(values);
        return values;
    }

    default float getFloat(long... indices) {
        return Values.at(this, indices).floatValue();
    }

    default double getDouble(long... indices) {
        return Values.at(this, indices).doubleValue();
    }

    default int getInt(long... indices) {
        return Values.at(this, indices).intValue();
    }

    default long getLong(long... indices) {
        return Values.at(this, indices).longValue();
    }

    default Number[] toArray() {
        return Values.numbers(this);
    }

    // Types and shapes.

    default NDArray duplicate() {
        NDArray copy = reshape(getShape());
        copy.setName(getName());
        return copy;
    }

    default NDArray toType(DataType dataType, boolean copy) {
        return copy && dataType == getDataType() ? duplicate() : Elementwise.cast(this, dataType);
    }

    /** Reshapes the array. One size may be -1. */
    default NDArray reshape(long... newShape) {
        return reshape(new Shape(newShape));
    }

    default NDArray reshape(Shape shape) {
        return Shapes.reshape(this, shape);
    }

    // Elementwise.

    default NDArray add(Number n) {
        return Elementwise.arithmetic("add", this, n);
    }

    default NDArray add(NDArray other) {
        return Elementwise.arithmetic("add", this, other);
    }

    default NDArray sub(Number n) {
        return Elementwise.arithmetic("sub", this, n);
    }

    default NDArray sub(NDArray other) {
        return Elementwise.arithmetic("sub", this, other);
    }

    default NDArray mul(Number n) {
        return Elementwise.arithmetic("mul", this, n);
    }

    default NDArray mul(NDArray other) {
        return Elementwise.arithmetic("mul", this, other);
    }

    default NDArray div(Number n) {
        return Elementwise.arithmetic("div", Elementwise.asReal(this), n);
    }

    default NDArray div(NDArray other) {
        return Elementwise.arithmetic("div", Elementwise.asReal(this), other);
    }

    default NDArray eq(Number n) {
        return Elementwise.comparison("eq", this, n);
    }

    default NDArray eq(NDArray other) {
        return Elementwise.comparison("eq", this, other);
    }

    default NDArray gt(Number n) {
        return Elementwise.comparison("gt", this, n);
    }

    default NDArray gt(NDArray other) {
        return Elementwise.comparison("gt", this, other);
    }

    default NDArray neg() {
        return Elementwise.unary("neg", this);
    }

    default NDArray abs() {
        return Elementwise.unary("abs", this);
    }

    default NDArray square() {
        return Elementwise.unary("square", this);
    }

    default NDArray sqrt() {
        return Elementwise.real("sqrt", this);
    }

    default NDArray exp() {
        return Elementwise.real("exp", this);
    }

    default NDArray log() {
        return Elementwise.real("log", this);
    }

    default NDArray tanh() {
        return Elementwise.real("tanh", this);
    }

    // Along axes.

    default NDArray sum() {
        return sum(Reductions.allAxes(this));
    }

    default NDArray sum(int[] axes) {
        return sum(axes, false);
    }

    default NDArray sum(int[] axes, boolean keepDims) {
        return Reductions.sum(this, axes, keepDims);
    }

    default NDArray mean() {
        return mean(Reductions.allAxes(this));
    }

    default NDArray mean(int[] axes) {
        return mean(axes, false);
    }

    default NDArray mean(int[] axes, boolean keepDims) {
        return Reductions.mean(this, axes, keepDims);
    }

    default NDArray argMax(int axis) {
        return Reductions.argMax(this, axis);
    }

    default NDArray logSoftmax(int axis) {
        return Reductions.along("log_softmax", this, axis);
    }
}
