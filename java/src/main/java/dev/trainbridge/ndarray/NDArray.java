package dev.trainbridge.ndarray;

import dev.trainbridge.Device;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.ops.Assignment;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Functions;
import dev.trainbridge.internal.ops.Ordering;
import dev.trainbridge.internal.ops.Padding;
import dev.trainbridge.internal.ops.Products;
import dev.trainbridge.internal.ops.Reductions;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.ndarray.index.NDIndex;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/**
 * An array of numbers. Inside a block, a loss or a gradient collector, operations are recorded, and
 * run together when a value or a gradient is needed. Elsewhere each runs at once.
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

    /** Has backward passes give this array a gradient. It then stands for its present values. */
    void setRequiresGradient(boolean requiresGrad);

    boolean hasGradient();

    /**
     * Returns the gradient that backward passes have left since the last update, summed over the
     * devices. Changing it in place changes what {@code Trainer.step} applies.
     */
    NDArray getGradient();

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

    default boolean getBoolean(long... indices) {
        return getDouble(indices) != 0;
    }

    default boolean[] toBooleanArray() {
        ByteBuffer source = Values.bytesOf(this, DataType.BOOLEAN);
        boolean[] values = new boolean[source.remaining()];
        IntStream.range(0, values.length).forEach(i -> values[i] = source.get(i) != 0);
        return values;
    }

    default int[] toUint8Array() {
        ByteBuffer source = Values.bytesOf(this, DataType.UINT8);
        return IntStream.range(0, source.remaining())
                .map(i -> Byte.toUnsignedInt(source.get(i)))
                .toArray();
    }

    default byte[] toByteArray() {
        return toByteBuffer().array();
    }

    /** Returns a copy of the raw elements, in native order. */
    default ByteBuffer toByteBuffer() {
        ByteBuffer source = HostArray.of(this).bytes();
        return ByteBuffer.allocate(source.remaining()).order(source.order()).put(source).flip();
    }

    default boolean contentEquals(NDArray other) {
        return Values.areEqual(this, other);
    }

    default boolean allClose(NDArray other) {
        return allClose(other, 1e-5, 1e-8, false);
    }

    default boolean allClose(NDArray other, double rtol, double atol, boolean equalNan) {
        return Values.allClose(this, other, rtol, atol, equalNan);
    }

    // Indexing. What is got is a copy, never a view.

    default NDArray get(NDIndex index) {
        return Access.ENTRIES.of(index).applyTo(this);
    }

    /** Indexes in NumPy's notation, such as {@code ":, -1"}. */
    default NDArray get(String indices, Object... args) {
        return get(new NDIndex(indices, args));
    }

    default NDArray get(long... indices) {
        return get(new NDIndex(indices));
    }

    /** Takes the rows at these positions, or the elements where a mask is true. */
    default NDArray get(NDArray index) {
        return get("{}", index);
    }

    default void set(NDIndex index, NDArray value) {
        Assignment.set(this, Access.ENTRIES.of(index), value);
    }

    default void set(NDIndex index, Number value) {
        try (NDArray scalar = Elementwise.scalarLike(this, value)) {
            set(index, scalar);
        }
    }

    default void set(float[] data) {
        Assignment.overwrite(this, getManager().create(data, getShape()));
    }

    default void copyTo(NDArray array) {
        Assignment.overwrite(array, duplicate());
    }

    // Types and shapes.

    default NDArray duplicate() {
        return Shapes.duplicate(this);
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

    /** Returns the array or a copy, on the host still. */
    default NDArray toDevice(Device device, boolean copy) {
        return copy ? duplicate() : this;
    }

    default NDArray stopGradient() {
        return Elementwise.unary("detach", this);
    }

    default NDArray zerosLike() {
        return getManager().zeros(getShape(), getDataType());
    }

    default NDArray onesLike() {
        return getManager().ones(getShape(), getDataType());
    }

    default NDArray flatten() {
        return reshape(size());
    }

    default NDArray expandDims(int axis) {
        int at = Shapes.axis(getShape().add(1), axis);
        return reshape(getShape().slice(0, at).add(1).addAll(getShape().slice(at)));
    }

    default NDArray squeeze() {
        return reshape(LongStream.of(getShape().getShape()).filter(size -> size != 1).toArray());
    }

    default NDArray squeeze(int axis) {
        return squeeze(new int[] {axis});
    }

    default NDArray squeeze(int[] axes) {
        return Shapes.squeeze(this, axes);
    }

    default NDArray transpose() {
        return transpose(IntStream.of(Reductions.allAxes(this)).map(axis -> -1 - axis).toArray());
    }

    default NDArray transpose(int... axes) {
        return Shapes.transpose(this, axes);
    }

    default NDArray swapAxes(int axis1, int axis2) {
        int[] order = Reductions.allAxes(this);
        order[Shapes.axis(getShape(), axis1)] = axis2;
        order[Shapes.axis(getShape(), axis2)] = axis1;
        return transpose(order);
    }

    default NDArray broadcast(Shape shape) {
        return Shapes.broadcast(this, shape);
    }

    default NDArray broadcast(long... shape) {
        return broadcast(new Shape(shape));
    }

    default NDArray flip(int... axes) {
        return Shapes.flip(this, axes);
    }

    default NDArray repeat(int axis, long repeats) {
        return Shapes.remap(this, axis, size(axis) * repeats, i -> i / repeats);
    }

    default NDArray tile(int axis, long repeats) {
        return Shapes.remap(this, axis, size(axis) * repeats, i -> i % size(axis));
    }

    default NDArray concat(NDArray array) {
        return concat(array, 0);
    }

    default NDArray concat(NDArray array, int axis) {
        return NDArrays.concat(new NDList(this, array), axis);
    }

    default NDArray stack(NDArray array) {
        return stack(array, 0);
    }

    default NDArray stack(NDArray array, int axis) {
        return NDArrays.stack(new NDList(this, array), axis);
    }

    default NDList split(long sections) {
        return split(sections, 0);
    }

    /** Cuts the array into this many equal parts. */
    default NDList split(long sections, int axis) {
        return Shapes.split(this, sections, axis);
    }

    default NDList split(long[] indices) {
        return split(indices, 0);
    }

    /** Cuts the array before each of these positions. */
    default NDList split(long[] indices, int axis) {
        return Shapes.split(this, indices, axis);
    }

    default NDArray oneHot(int depth) {
        return oneHot(depth, DataType.FLOAT32);
    }

    default NDArray oneHot(int depth, DataType dataType) {
        return expandDims(-1).eq(getManager().arange(depth)).toType(dataType, false);
    }

    default NDArray oneHot(int depth, float onValue, float offValue, DataType dataType) {
        NDArray on = getManager().create(onValue);
        NDArray off = getManager().create(offValue);
        return NDArrays.where(oneHot(depth, DataType.BOOLEAN), on, off).toType(dataType, false);
    }

    // Elementwise. The methods that end in i change the array itself.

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
        NDArray dividend = other.getDataType().isFloating() ? this : Elementwise.asReal(this);
        return Elementwise.arithmetic("div", dividend, other);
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

    default NDArray mod(Number n) {
        return Elementwise.widening("mod", this, n);
    }

    default NDArray mod(NDArray other) {
        return Elementwise.arithmetic("mod", this, other);
    }

    default NDArray pow(Number n) {
        return Elementwise.widening("pow", this, n);
    }

    default NDArray pow(NDArray other) {
        return Elementwise.arithmetic("pow", this, other);
    }

    default NDArray neq(Number n) {
        return Elementwise.comparison("neq", this, n);
    }

    default NDArray neq(NDArray other) {
        return Elementwise.comparison("neq", this, other);
    }

    default NDArray gte(Number n) {
        return Elementwise.comparison("gte", this, n);
    }

    default NDArray gte(NDArray other) {
        return Elementwise.comparison("gte", this, other);
    }

    default NDArray lt(Number n) {
        return Elementwise.comparison("lt", this, n);
    }

    default NDArray lt(NDArray other) {
        return Elementwise.comparison("lt", this, other);
    }

    default NDArray lte(Number n) {
        return Elementwise.comparison("lte", this, n);
    }

    default NDArray lte(NDArray other) {
        return Elementwise.comparison("lte", this, other);
    }

    default NDArray maximum(Number n) {
        return Functions.maximum(this, n);
    }

    default NDArray maximum(NDArray other) {
        return Elementwise.arithmetic("maximum", this, other);
    }

    default NDArray minimum(Number n) {
        return Functions.minimum(this, n);
    }

    default NDArray minimum(NDArray other) {
        return Elementwise.arithmetic("minimum", this, other);
    }

    default NDArray addi(Number n) {
        return Assignment.overwrite(this, add(n));
    }

    default NDArray addi(NDArray other) {
        return Assignment.overwrite(this, add(other));
    }

    default NDArray subi(Number n) {
        return Assignment.overwrite(this, sub(n));
    }

    default NDArray subi(NDArray other) {
        return Assignment.overwrite(this, sub(other));
    }

    default NDArray muli(Number n) {
        return Assignment.overwrite(this, mul(n));
    }

    default NDArray muli(NDArray other) {
        return Assignment.overwrite(this, mul(other));
    }

    default NDArray divi(Number n) {
        return Assignment.overwrite(this, div(n));
    }

    default NDArray divi(NDArray other) {
        return Assignment.overwrite(this, div(other));
    }

    default NDArray clip(Number min, Number max) {
        return Functions.atMost(Functions.atLeast(this, min), max);
    }

    default NDArray sign() {
        return Elementwise.unary("sign", this);
    }

    default NDArray floor() {
        return Elementwise.rounded(this, x -> Elementwise.unary("floor", x));
    }

    default NDArray ceil() {
        return Elementwise.rounded(this, x -> Elementwise.unary("ceil", x));
    }

    default NDArray sin() {
        return Elementwise.real("sin", this);
    }

    default NDArray cos() {
        return Elementwise.real("cos", this);
    }

    default NDArray tan() {
        return Elementwise.real("tan", this);
    }

    default NDArray erf() {
        return Elementwise.real("erf", this);
    }

    /** Rounds halves away from zero. */
    default NDArray round() {
        return Functions.round(this);
    }

    default NDArray log2() {
        return log().div(Math.log(2));
    }

    default NDArray log10() {
        return log().div(Math.log(10));
    }

    default NDArray isNaN() {
        return neq(this);
    }

    default NDArray logicalNot() {
        return eq(0);
    }

    default NDArray logicalAnd(NDArray other) {
        return neq(0).toType(DataType.INT32, false).mul(other.neq(0)).neq(0);
    }

    default NDArray logicalOr(NDArray other) {
        return logicalNot().logicalAnd(other.logicalNot()).logicalNot();
    }

    default NDArray logicalXor(NDArray other) {
        return neq(0).neq(other.neq(0));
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

    default NDArray max() {
        return max(Reductions.allAxes(this));
    }

    default NDArray max(int[] axes) {
        return max(axes, false);
    }

    default NDArray max(int[] axes, boolean keepDims) {
        return Reductions.reduce("max", this, axes, keepDims);
    }

    default NDArray min() {
        return min(Reductions.allAxes(this));
    }

    default NDArray min(int[] axes) {
        return min(axes, false);
    }

    default NDArray min(int[] axes, boolean keepDims) {
        return Reductions.reduce("min", this, axes, keepDims);
    }

    default NDArray prod() {
        return prod(Reductions.allAxes(this));
    }

    default NDArray prod(int[] axes) {
        return prod(axes, false);
    }

    default NDArray prod(int[] axes, boolean keepDims) {
        return Reductions.prod(this, axes, keepDims);
    }

    default NDArray norm() {
        return square().sum().sqrt();
    }

    default NDArray norm(int[] axes) {
        return norm(axes, false);
    }

    /** Returns the Euclidean norm. */
    default NDArray norm(int[] axes, boolean keepDims) {
        return square().sum(axes, keepDims).sqrt();
    }

    default NDArray countNonzero() {
        return neq(0).sum();
    }

    default NDArray all() {
        return eq(0).sum().eq(0);
    }

    default NDArray any() {
        return countNonzero().gt(0);
    }

    default NDArray argMax() {
        return flatten().argMax(0);
    }

    default NDArray argMin() {
        return flatten().argMin(0);
    }

    default NDArray argMin(int axis) {
        return Reductions.argMin(this, axis);
    }

    default NDArray softmax(int axis) {
        return Reductions.along("softmax", this, axis);
    }

    default NDArray cumSum(int axis) {
        return Reductions.cumSum(this, axis);
    }

    /** Scales each vector along axis 1 to a Euclidean norm of 1. */
    default NDArray normalize() {
        return normalize(2, 1);
    }

    default NDArray normalize(double exponent, long dim) {
        return normalize(exponent, dim, 1e-12);
    }

    /** Divides each vector along an axis by its p-norm, or by eps if that is greater. */
    default NDArray normalize(double exponent, long dim, double eps) {
        return Reductions.normalize(this, exponent, (int) dim, eps);
    }

    // Order, and positions.

    default NDArray argSort() {
        return argSort(-1);
    }

    default NDArray argSort(int axis) {
        return argSort(axis, true);
    }

    /** Returns the positions that would sort an axis. Equal values keep their order. */
    default NDArray argSort(int axis, boolean ascending) {
        return Ordering.argSort(this, axis, ascending);
    }

    default NDArray sort() {
        return sort(-1);
    }

    default NDArray sort(int axis) {
        return Elementwise.fused(new NDList(this), only -> gather(argSort(axis), axis));
    }

    default NDList topK(int k, int axis) {
        return topK(k, axis, true, true);
    }

    /** Returns the k greatest or least values along an axis, always sorted, and their positions. */
    default NDList topK(int k, int axis, boolean largest, boolean sorted) {
        return Ordering.top(this, k, axis, !largest);
    }

    /** Takes, at each position of the index, the element that it names along an axis. */
    default NDArray gather(NDArray index, int axis) {
        return Ordering.gather(this, index, axis);
    }

    /** Takes elements by their positions in the flattened array, in the shape of the index. */
    default NDArray take(NDArray index) {
        return Elementwise.fused(new NDList(this), only -> Shapes.take(flatten(), index, 0));
    }

    default NDArray take(NDManager manager, NDArray index) {
        NDArray taken = take(index);
        taken.attach(manager);
        return taken;
    }

    default NDArray sequenceMask(NDArray sequenceLength) {
        return sequenceMask(sequenceLength, 0);
    }

    /** Sets what lies past each row's length, on axis 1, to a value. */
    default NDArray sequenceMask(NDArray sequenceLength, float value) {
        return Padding.mask(this, sequenceLength, value);
    }

    /** Pads by pairs of sizes, before and after, of which the first is for the last axis. */
    default NDArray pad(Shape padding, double value) {
        return Padding.pad(this, padding, value);
    }

    // Products.

    default NDArray matMul(NDArray other) {
        return Products.matMul(this, other);
    }

    default NDArray batchMatMul(NDArray other) {
        return matMul(other);
    }

    default NDArray batchDot(NDArray other) {
        return matMul(other);
    }

    /** Multiplies as NumPy's dot does. */
    default NDArray dot(NDArray other) {
        return Products.dot(this, other);
    }
}
