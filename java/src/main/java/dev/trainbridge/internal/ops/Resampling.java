package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;

/** Ways to give an axis another size. Pixels are taken to lie at their centres. */
public enum Resampling {
    NEAREST,
    /** Where a pixel lies on a border, these two fall as the libraries' own rounding does. */
    PYTORCH_NEAREST,
    OPENCV_NEAREST,
    LINEAR,
    CUBIC,
    /** These two widen their filters when they shrink, as PyTorch's antialiasing and Pillow do. */
    SMOOTH_LINEAR,
    SMOOTH_CUBIC,
    /** The mean of all the pixels that a new one touches. */
    PYTORCH_AREA,
    /** The same, with each weighed by how much of it is covered. */
    OPENCV_AREA;

    private static final float CUBIC_SHARPNESS = -0.75f;
    private static final float SMOOTH_CUBIC_SHARPNESS = -0.5f;

    /** An old position's share in a new one. */
    private record Tap(int source, float weight) {}

    /** Returns reals. With {@code corners}, LINEAR and CUBIC keep the outermost pixels in place. */
    public NDArray resize(NDArray x, int axis, int size, boolean corners) {
        if (x.size() == 0 || size < 1) {
            throw new DataException(
                    "An array of shape "
                            + x.getShape()
                            + " cannot be resized to "
                            + size
                            + ". Both must have pixels.");
        }
        int along = Shapes.axis(x.getShape(), axis);
        int from = (int) x.size(along);
        List<List<Tap>> taps =
                IntStream.range(0, size).mapToObj(i -> taps(i, from, size, corners)).toList();
        if (Dispatch.isDeferred() && picksOnePixel()) {
            return Shapes.remap(
                    Elementwise.asReal(x), along, size, i -> taps.get((int) i).get(0).source);
        }
        if (Dispatch.isDeferred() || x.getDataType() == DataType.FLOAT64) {
            float[] matrix = new float[from * size];
            for (int i = 0; i < size; i++) {
                for (Tap tap : taps.get(i)) {
                    matrix[tap.source * size + i] += tap.weight;
                }
            }
            return x.swapAxes(along, -1)
                    .matMul(x.getManager().create(matrix, new Shape(from, size)))
                    .swapAxes(along, -1);
        }
        int run = (int) x.getShape().slice(along + 1).size();
        float[] values = onHost(Values.reals(x), run, from, taps);
        return x.getManager().create(values, Shape.update(x.getShape(), along, size));
    }

    /** Each position on the axis has a run of so many values. */
    private static float[] onHost(float[] source, int run, int from, List<List<Tap>> taps) {
        Tap[][] table = taps.stream().map(own -> own.toArray(Tap[]::new)).toArray(Tap[][]::new);
        float[] target = new float[source.length / from * table.length];
        int next = 0;
        for (int line = 0; line < source.length; line += from * run) {
            for (Tap[] own : table) {
                // The run is innermost, so that no sum waits for the one before it.
                for (Tap tap : own) {
                    int first = line + tap.source * run;
                    for (int i = 0; i < run; i++) {
                        target[next + i] = fused(tap.weight, source[first + i], target[next + i]);
                    }
                }
                next += run;
            }
        }
        return target;
    }

    private boolean picksOnePixel() {
        return this == NEAREST || this == PYTORCH_NEAREST || this == OPENCV_NEAREST;
    }

    private List<Tap> taps(int position, int from, int to, boolean corners) {
        double place =
                corners
                        ? position * (from - 1.0) / Math.max(1, to - 1)
                        : (position + 0.5) * from / to - 0.5;
        return switch (this) {
            case NEAREST -> at((long) position * from / to, from);
            case PYTORCH_NEAREST -> at((long) (position * ((float) from / to)), from);
            case OPENCV_NEAREST -> at((long) (position * (1 / ((double) to / from))), from);
            case LINEAR, CUBIC -> around(place, from);
            case SMOOTH_LINEAR, SMOOTH_CUBIC -> smoothed(position, from, (float) from / to);
            case PYTORCH_AREA, OPENCV_AREA -> covered(position, from, to);
        };
    }

    private static List<Tap> at(long source, int from) {
        return List.of(new Tap((int) Math.min(source, from - 1), 1));
    }

    /** The pixels at the edges go on beyond them. */
    private List<Tap> around(double place, int from) {
        int before = (int) Math.floor(place);
        return IntStream.rangeClosed(before + 1 - reach(), before + reach())
                .mapToObj(
                        i ->
                                new Tap(
                                        Math.max(0, Math.min(i, from - 1)),
                                        filter((float) Math.abs(i - place))))
                .toList();
    }

    /** At the edges the filter is cut off, and the rest is scaled up. */
    private List<Tap> smoothed(int position, int from, float scale) {
        float stretch = Math.max(scale, 1);
        float centre = (float) (scale * (position + 0.5));
        int first = Math.max(0, (int) (centre - reach() * stretch + 0.5));
        int end = Math.min(from, (int) (centre + reach() * stretch + 0.5));
        float[] weights = new float[end - first];
        float total = 0;
        for (int i = 0; i < weights.length; i++) {
            weights[i] = filter((float) Math.abs((first + i - centre + 0.5) * (1 / stretch)));
            total += weights[i];
        }
        float all = total;
        return IntStream.range(first, end)
                .mapToObj(i -> new Tap(i, weights[i - first] / all))
                .toList();
    }

    private List<Tap> covered(int position, int from, int to) {
        long start = (long) position * from; // An old pixel is as wide as the new size.
        int first = (int) (start / to);
        int end = (int) ((start + from + to - 1) / to);
        List<Tap> taps = new ArrayList<>();
        for (int i = first; i < end; i++) {
            long overlap = Math.min(start + from, (i + 1L) * to) - Math.max(start, (long) i * to);
            taps.add(new Tap(i, this == OPENCV_AREA ? (float) overlap / from : 1f / (end - first)));
        }
        return taps;
    }

    private int reach() {
        return this == CUBIC || this == SMOOTH_CUBIC ? 2 : 1;
    }

    private float filter(float distance) {
        if (distance >= reach()) {
            return 0;
        }
        if (reach() == 1) {
            return 1 - distance;
        }
        float a = this == CUBIC ? CUBIC_SHARPNESS : SMOOTH_CUBIC_SHARPNESS;
        return distance < 1
                ? fused(fused(a + 2, distance, -(a + 3)) * distance, distance, 1)
                : fused(fused(fused(a, distance, -5 * a), distance, 8 * a), distance, -4 * a);
    }

    /**
     * Multiplies and adds with one rounding, as PyTorch's kernels do. Its bytes are cut off, so the
     * last bit counts. {@code Math.fma} would crawl on a processor that lacks the instruction.
     */
    private static float fused(float x, float y, float added) {
        return (float) ((double) x * y + added);
    }
}
