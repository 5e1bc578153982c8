package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Map;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/** How a convolution or a pool slides over the axes after the channels. */
public record Window(
        Shape kernel,
        Shape stride,
        Shape padding,
        Shape dilation,
        Rounding rounding,
        boolean countPadding) {
    /** What becomes of a last window that does not fit. */
    public enum Rounding {
        DOWN,
        UP,
        /** It is kept even if it covers none of the input. Only MXNet can compute that. */
        UP_PAST_THE_END
    }

    /** Returns a shape with this many axes of one size. */
    public static Shape all(int axes, long size) {
        return new Shape(LongStream.generate(() -> size).limit(axes).toArray());
    }

    /** Checks that the window has this many axes, and returns it. */
    public Window over(int axes) {
        boolean fits =
                Stream.of(kernel, stride, padding, dilation)
                        .allMatch(shape -> shape.dimension() == axes && shape.size() >= 0);
        if (!fits || kernel.size() * stride.size() * dilation.size() == 0) {
            throw new IllegalArgumentException(
                    "The kernel "
                            + kernel
                            + ", stride "
                            + stride
                            + ", padding "
                            + padding
                            + " and dilation "
                            + dilation
                            + " must each have "
                            + axes
                            + " sizes, and only padding may be 0.");
        }
        return this;
    }

    /** Returns the shape of the output, with this many channels. */
    public Shape outputShape(Shape input, long channels) {
        if (input.dimension() != kernel.dimension() + 2) {
            throw new DataException(
                    "A kernel of shape "
                            + kernel
                            + " was given an input of shape "
                            + input
                            + ". Give it rows, channels, and one axis for each of the kernel's.");
        }
        Shape output = new Shape(input.head(), channels);
        for (int axis = 0; axis < kernel.dimension(); axis++) {
            long size = input.get(axis + 2);
            long room =
                    size + 2 * padding.get(axis) - dilation.get(axis) * (kernel.get(axis) - 1) - 1;
            if (room < 0) {
                throw new DataException(
                        "A kernel of shape "
                                + kernel
                                + " does not fit in an input of shape "
                                + input
                                + ". Add padding, or shrink the kernel.");
            }
            long slack = rounding == Rounding.DOWN ? 0 : stride.get(axis) - 1;
            long steps = (room + slack) / stride.get(axis);
            boolean isDropped =
                    rounding == Rounding.UP && steps * stride.get(axis) >= size + padding.get(axis);
            output = output.add(isDropped ? steps : steps + 1);
        }
        return output;
    }

    /**
     * Convolves with a weight of shape (filters, channels / groups, kernel), and a bias or null.
     */
    public NDArray convolve(NDArray input, NDArray weight, NDArray bias, int groups) {
        Shape shape = outputShape(input.getShape(), weight.size(0));
        if (input.size(1) != weight.size(1) * groups || weight.size(0) % groups != 0) {
            throw new DataException(
                    "A convolution with a weight of shape "
                            + weight.getShape()
                            + " in "
                            + groups
                            + " groups was given an input of shape "
                            + input.getShape()
                            + ". Their channels must agree.");
        }
        NDArray x = input.toType(weight.getDataType(), false);
        Object[] operands =
                bias == null ? new Object[] {x, weight} : new Object[] {x, weight, bias};
        return Dispatch.apply(
                "convolution", shape, x.getDataType(), Map.of("window", describe()), operands);
    }

    /**
     * Applies the transpose of a convolution with a weight of shape (channels, filters / groups,
     * kernel), and adds a bias or null. The output is longer by {@code extra} at its far ends.
     */
    public NDArray spread(NDArray input, NDArray weight, NDArray bias, int groups, Shape extra) {
        int axes = kernel.dimension();
        if (input.getShape().dimension() != axes + 2
                || input.size(1) != weight.size(0)
                || weight.size(0) % groups != 0) {
            throw new DataException(
                    "A transposed convolution with a weight of shape "
                            + weight.getShape()
                            + " in "
                            + groups
                            + " groups was given an input of shape "
                            + input.getShape()
                            + ". Their axes and channels must agree.");
        }
        Shape shape = new Shape(input.size(0), weight.size(1) * groups);
        for (int axis = 0; axis < axes; axis++) {
            long size =
                    (input.size(axis + 2) - 1) * stride.get(axis)
                            + dilation.get(axis) * (kernel.get(axis) - 1)
                            + 1
                            + extra.get(axis)
                            - 2 * padding.get(axis);
            if (size < 1 || extra.get(axis) >= stride.get(axis)) {
                throw new DataException(
                        "A transposed convolution has the padding "
                                + padding
                                + " and the output padding "
                                + extra
                                + ". The first must leave some output, and the second be below the"
                                + " stride.");
            }
            shape = shape.add(size);
        }
        NDArray x = input.toType(weight.getDataType(), false);
        Object[] operands =
                bias == null ? new Object[] {x, weight} : new Object[] {x, weight, bias};
        return Dispatch.apply(
                "deconvolution",
                shape,
                x.getDataType(),
                Map.of("window", describe(), "extra", extra.getShape(), "groups", groups),
                operands);
    }

    /** Takes the p-th root of the sum of each window's p-th powers. */
    public NDArray powerPool(NDArray input, double p) {
        Shape output = outputShape(input.getShape(), input.size(1));
        int axes = kernel.dimension();
        // With zeros under every window, each mean has the same divisor.
        Shape margins = new Shape();
        for (int axis = axes - 1; axis >= 0; axis--) {
            long covered = (output.get(axis + 2) - 1) * stride.get(axis) + kernel.get(axis);
            margins =
                    margins.add(
                            padding.get(axis),
                            Math.max(0, covered - padding.get(axis) - input.size(axis + 2)));
        }
        NDArray means =
                new Window(kernel, stride, all(axes, 0), dilation, Rounding.DOWN, true)
                        .pool(input.pow(p).pad(margins, 0), true);
        return Functions.root(means.mul(kernel.size()), p);
    }

    /** Takes each window's mean or its greatest value. */
    public NDArray pool(NDArray input, boolean average) {
        if (IntStream.range(0, kernel.dimension())
                .anyMatch(axis -> 2 * padding.get(axis) > kernel.get(axis))) {
            throw new IllegalArgumentException(
                    "The padding "
                            + padding
                            + " is over half of the pool's kernel "
                            + kernel
                            + ". Reduce it.");
        }
        NDArray x = Elementwise.asReal(input);
        Shape shape = outputShape(x.getShape(), x.size(1));
        boolean commutes = !average && rounding != Rounding.UP_PAST_THE_END;
        NDArray beforeRelu = commutes ? Dispatch.sourceOf(x, "relu", 0) : null;
        if (beforeRelu != null) { // After the pool there are fewer elements.
            return Elementwise.unary("relu", pool(beforeRelu, false));
        }
        return Dispatch.apply(
                "pool",
                shape,
                x.getDataType(),
                Map.of(
                        "window",
                        describe(),
                        "average",
                        average,
                        "sizes",
                        shape.slice(2).getShape()),
                x);
    }

    private Map<String, ?> describe() {
        return Map.of(
                "kernel",
                kernel.getShape(),
                "stride",
                stride.getShape(),
                "padding",
                padding.getShape(),
                "dilation",
                dilation.getShape(),
                "ceil",
                rounding != Rounding.DOWN,
                "count_padding",
                countPadding);
    }
}
