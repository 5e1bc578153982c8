package dev.trainbridge.internal.array;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.function.BiFunction;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;

/** Making host arrays from Java's values. */
public final class Creation {
    private Creation() {}

    /** Returns the type of a buffer's elements. */
    public static DataType typeOf(Buffer data) {
        if (data instanceof FloatBuffer) {
            return DataType.FLOAT32;
        } else if (data instanceof DoubleBuffer) {
            return DataType.FLOAT64;
        } else if (data instanceof IntBuffer) {
            return DataType.INT32;
        } else if (data instanceof LongBuffer) {
            return DataType.INT64;
        } else if (data instanceof ByteBuffer) {
            return DataType.INT8;
        }
        throw new IllegalArgumentException(
                "Arrays cannot be made from this kind of buffer. Use floats, doubles, ints, longs"
                        + " or bytes.");
    }

    /** Copies a buffer's remaining elements, and leaves its position alone. */
    public static NDArray copyOf(NDManager manager, Buffer data, Shape shape, DataType type) {
        Buffer elements = data instanceof ByteBuffer raw ? elementsOf(raw, type) : data.duplicate();
        if (!(elements instanceof ByteBuffer) && typeOf(elements) != type) {
            throw new IllegalArgumentException(
                    "The buffer holds "
                            + typeOf(elements)
                            + ", not "
                            + type
                            + ". Create the array as it is, then call toType.");
        }
        HostArray array =
                HostArray.allocate(manager, requireSize(shape, elements.remaining()), type);
        ByteBuffer target = array.bytes();
        switch (type) {
            case FLOAT32 -> target.asFloatBuffer().put((FloatBuffer) elements);
            case FLOAT64 -> target.asDoubleBuffer().put((DoubleBuffer) elements);
            case INT32 -> target.asIntBuffer().put((IntBuffer) elements);
            case INT64 -> target.asLongBuffer().put((LongBuffer) elements);
            default -> target.put((ByteBuffer) elements);
        }
        return array;
    }

    /** Stacks the rows of a two-dimensional Java array. */
    public static NDArray fromRows(
            NDManager manager, int count, BiFunction<NDManager, Integer, NDArray> row) {
        if (count == 0) {
            throw new DataException(
                    "The array has no rows, so it has no shape. Pass at least one row.");
        }
        try (NDManager scratch = manager.newSubManager()) {
            return Copies.stack(
                    IntStream.range(0, count).mapToObj(i -> row.apply(scratch, i)).toList(),
                    manager);
        }
    }

    /** Fills an array from each element's position. */
    public static NDArray computed(
            NDManager manager, Shape shape, DataType type, IntToDoubleFunction element) {
        HostArray array = HostArray.allocate(manager, shape, type);
        fill(array.bytes(), type, element);
        return array;
    }

    /** Fills an array with one value. */
    public static NDArray constant(NDManager manager, Shape shape, DataType type, double value) {
        HostArray array = HostArray.allocate(manager, shape, type);
        ByteBuffer bytes = array.bytes();
        int done = Math.min(type.getNumOfBytes(), bytes.limit());
        fill(Buffers.view(bytes, done), type, i -> value);
        while (done < bytes.limit()) {
            int more = Math.min(done, bytes.limit() - done);
            bytes.put(done, bytes, 0, more);
            done += more;
        }
        return array;
    }

    /** Draws a random node's values on the host. */
    static ByteBuffer draw(Node node) {
        SplittableRandom random = Randomness.stream();
        double rate = node.attributes.get("rate") instanceof Number given ? given.doubleValue() : 0;
        int bytes = Limits.requireFit(node.shape, node.type);
        ByteBuffer values = Buffers.acquire(bytes);
        fill(
                Buffers.view(values, bytes),
                node.type,
                switch (node.operation) {
                    case "normal" -> i -> random.nextGaussian();
                    case "uniform" -> i -> random.nextDouble();
                    default -> i -> random.nextDouble() < rate ? 0 : 1 / (1 - rate);
                });
        return values;
    }

    private static boolean drawsOnDevices(Shape shape) {
        return Dispatch.isDeferred() && shape.size() > 0;
    }

    static void fill(ByteBuffer target, DataType type, IntToDoubleFunction element) {
        for (int i = 0; target.hasRemaining(); i++) {
            double value = element.applyAsDouble(i);
            switch (type) {
                case FLOAT32 -> target.putFloat((float) value);
                case FLOAT64 -> target.putDouble(value);
                case INT32 -> target.putInt((int) value);
                case INT64 -> target.putLong((long) value);
                case BOOLEAN -> target.put((byte) (value == 0 ? 0 : 1));
                default -> target.put((byte) (int) value);
            }
        }
    }

    /** Draws {@code offset + scale * x}, for a standard normal or uniform x. */
    public static NDArray random(
            NDManager manager,
            boolean normal,
            double offset,
            double scale,
            Shape shape,
            DataType type) {
        if (drawsOnDevices(shape)) {
            DataType real = type.isFloating() ? type : DataType.FLOAT32;
            Map<String, ?> attributes =
                    Map.of("shape", shape.getShape(), "dtype", Bridge.typeName(real));
            return Recording.current()
                    .record(manager, normal ? "normal" : "uniform", shape, real, attributes)
                    .mul(scale)
                    .add(offset)
                    .toType(type, false);
        }
        SplittableRandom random = Randomness.stream();
        return computed(
                manager,
                shape,
                type,
                i -> offset + scale * (normal ? random.nextGaussian() : random.nextDouble()));
    }

    /** Draws whole numbers from low up to, but not including, high. */
    public static NDArray randomInteger(
            NDManager manager, long low, long high, Shape shape, DataType type) {
        if (drawsOnDevices(shape)) {
            return random(manager, false, low, high - low, shape, DataType.FLOAT64)
                    .floor()
                    .toType(type, false);
        }
        SplittableRandom random = Randomness.stream();
        return computed(manager, shape, type, i -> random.nextLong(low, high));
    }

    /** Counts from start up to, but not including, stop. */
    public static NDArray range(
            NDManager manager, double start, double stop, double step, DataType type) {
        Settings.check(step != 0, "A range cannot have a step of 0.");
        // Divided as floats, or a step of 0.1f could give one element too many.
        long count =
                (long)
                        Math.ceil(
                                type.isFloating()
                                        ? (float) (stop - start) / (float) step
                                        : (stop - start) / step);
        return computed(manager, new Shape(Math.max(count, 0)), type, i -> start + i * step);
    }

    /** Returns the shape, if it holds exactly this many elements. */
    public static Shape requireSize(Shape shape, long elements) {
        if (shape.size() != elements) {
            throw new DataException(
                    elements
                            + " values do not fit the shape "
                            + shape
                            + ", which holds "
                            + shape.size()
                            + ". Mend the data or the shape.");
        }
        return shape;
    }

    private static Buffer elementsOf(ByteBuffer raw, DataType type) {
        return switch (type) {
            case FLOAT32 -> raw.asFloatBuffer();
            case FLOAT64 -> raw.asDoubleBuffer();
            case INT32 -> raw.asIntBuffer();
            case INT64 -> raw.asLongBuffer();
            default -> raw.duplicate();
        };
    }
}
