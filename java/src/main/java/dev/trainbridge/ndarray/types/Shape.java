package dev.trainbridge.ndarray.types;

import dev.trainbridge.internal.array.SizeReads;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.LongStream;

/** The sizes of an array's axes, where -1 stands for a size that is not known. Immutable. */
public final class Shape {
    private final long[] sizes;

    public Shape(long... shape) {
        sizes = shape.clone();
        for (long size : sizes) {
            if (size < -1) {
                throw new IllegalArgumentException(
                        Arrays.toString(shape)
                                + " is not a shape. Give sizes of at least 0, or -1 for an unknown"
                                + " one.");
            }
        }
    }

    public Shape(List<Long> shape) {
        this(shape.stream().mapToLong(Long::longValue).toArray());
    }

    /** Returns a shape like the given one, but for the size of one axis. */
    public static Shape update(Shape shape, int dimension, long value) {
        long[] changed = shape.getShape();
        changed[shape.checked(dimension)] = value;
        return new Shape(changed);
    }

    public long[] getShape() {
        SizeReads.note(isScalar() ? 1 : sizes[0]);
        return sizes.clone();
    }

    /** Returns the number of axes. */
    public int dimension() {
        return sizes.length;
    }

    public long get(int dimension) {
        return dimension == 0 ? SizeReads.note(sizes[checked(0)]) : sizes[checked(dimension)];
    }

    public long head() {
        return get(0);
    }

    public long tail() {
        return get(sizes.length - 1);
    }

    public long getLastDimension() {
        return tail();
    }

    /** Returns the number of elements, or -1 if a size is not known. */
    public long size() {
        long product = 1;
        for (long size : sizes) {
            if (size < 0) {
                return -1;
            }
            if (Math.multiplyHigh(product, size) != 0 || product * size < 0) {
                throw new IllegalArgumentException(
                        "The shape "
                                + this
                                + " has more elements than can be counted, and is far over Java's"
                                + " limit of 2 GiB. Check its sizes.");
            }
            product *= size;
        }
        return SizeReads.note(product);
    }

    /** Returns the product of these axes' sizes. */
    public long size(int... dimensions) {
        long[] chosen = new long[dimensions.length];
        Arrays.setAll(chosen, i -> get(dimensions[i]));
        return new Shape(chosen).size();
    }

    public boolean isScalar() {
        return sizes.length == 0;
    }

    public Shape slice(int beginIndex) {
        return slice(beginIndex, sizes.length);
    }

    /** Returns the axes from one index up to another. A negative index counts from the end. */
    public Shape slice(int beginIndex, int endIndex) {
        int begin = beginIndex < 0 ? beginIndex + sizes.length : beginIndex;
        int end = endIndex < 0 ? endIndex + sizes.length : endIndex;
        if (begin < 0 || begin > end || end > sizes.length) {
            throw new IndexOutOfBoundsException(
                    "The shape "
                            + this
                            + " has no axes from "
                            + beginIndex
                            + " to "
                            + endIndex
                            + ".");
        }
        return new Shape(Arrays.copyOfRange(sizes, begin, end));
    }

    /** Returns this shape followed by more axes. */
    public Shape add(long... axes) {
        long[] joined = Arrays.copyOf(sizes, sizes.length + axes.length);
        System.arraycopy(axes, 0, joined, sizes.length, axes.length);
        return new Shape(joined);
    }

    public Shape addAll(Shape other) {
        return add(other.sizes);
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Shape shape && Arrays.equals(sizes, shape.sizes);
    }

    @Override
    public int hashCode() {
        return Arrays.hashCode(sizes);
    }

    @Override
    public String toString() {
        return LongStream.of(sizes)
                .mapToObj(Long::toString)
                .collect(Collectors.joining(", ", "(", ")"));
    }

    private int checked(int dimension) {
        if (dimension < 0 || dimension >= sizes.length) {
            throw new IndexOutOfBoundsException(
                    "The shape " + this + " has no axis " + dimension + ".");
        }
        return dimension;
    }
}
