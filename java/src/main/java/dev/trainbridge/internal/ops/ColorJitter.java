package dev.trainbridge.internal.ops;

import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;

/** Changes to the colours of an image of shape (..., 3), whose values run from 0 to 255. */
public final class ColorJitter {
    private static final float[] LUMINANCE = {0.299f, 0.587f, 0.114f};

    private ColorJitter() {}

    public static NDArray brightness(NDArray image, double factor) {
        float[] values = read(image);
        return like(image, image.getShape(), i -> factor * values[i]);
    }

    /** Scales each value's distance from the whole image's grey. */
    public static NDArray contrast(NDArray image, double factor) {
        float[] values = read(image);
        double grey =
                (image.size(-1) == 1
                                ? IntStream.range(0, values.length).mapToDouble(i -> values[i])
                                : IntStream.range(0, values.length / 3)
                                        .mapToDouble(pixel -> grey(values, pixel)))
                        .average()
                        .orElse(0);
        return like(image, image.getShape(), i -> grey + factor * (values[i] - grey));
    }

    /** Scales each value's distance from its own pixel's grey. */
    public static NDArray saturation(NDArray image, double factor) {
        float[] values = read(image);
        return like(
                image,
                image.getShape(),
                i -> factor * values[i] + (1 - factor) * grey(values, i / 3));
    }

    /** Moves each pixel round the circle of hues, and keeps its greatest and least values. */
    public static NDArray hue(NDArray image, double turns) {
        float[] values = read(image);
        return like(
                image,
                image.getShape(),
                i -> {
                    int pixel = i - i % 3;
                    float red = values[pixel];
                    float green = values[pixel + 1];
                    float blue = values[pixel + 2];
                    float most = Math.max(red, Math.max(green, blue));
                    float range = most - Math.min(red, Math.min(green, blue));
                    if (range == 0) {
                        return most;
                    }
                    double sixths =
                            most == red
                                    ? (green - blue) / range
                                    : most == green
                                            ? 2 + (blue - red) / range
                                            : 4 + (red - green) / range;
                    double away = Math.abs(Math.IEEEremainder(sixths + 6 * turns - 2 * (i % 3), 6));
                    return most - range * Math.max(0, Math.min(1, away - 1));
                });
    }

    /** Makes an array of an image's type. Integers are rounded, and bytes do not overflow. */
    public static NDArray like(NDArray image, Shape shape, IntToDoubleFunction element) {
        DataType type = image.getDataType();
        double least =
                type == DataType.UINT8 ? 0 : type == DataType.INT8 ? -128 : -Double.MAX_VALUE;
        double most = type == DataType.UINT8 ? 255 : type == DataType.INT8 ? 127 : Double.MAX_VALUE;
        return Creation.computed(
                image.getManager(),
                shape,
                type,
                type.isFloating()
                        ? element
                        : i ->
                                Math.max(
                                        least,
                                        Math.min(most, Math.rint(element.applyAsDouble(i)))));
    }

    private static double grey(float[] values, int pixel) {
        return LUMINANCE[0] * values[3 * pixel]
                + LUMINANCE[1] * values[3 * pixel + 1]
                + LUMINANCE[2] * values[3 * pixel + 2];
    }

    private static float[] read(NDArray image) {
        Recording recording = Recording.current();
        if (recording != null && recording.needsGradient(image)) {
            throw new UnsupportedOperationException(
                    "A change of colour has no gradient. Make it in the data set's pipeline, or"
                            + " call stopGradient first.");
        }
        return Values.reals(image);
    }
}
