package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.List;
import java.util.stream.IntStream;

/** Ways to give an axis another size. Pixels are taken to lie at their centres, as in OpenCV. */
public enum Resampling {
    NEAREST,
    LINEAR,
    AREA,
    CUBIC;

    private static final double CUBIC_SHARPNESS = -0.75;

    /** An old position's share in a new one. */
    private record Tap(int source, float weight) {}

    /** Returns reals. With {@code corners}, the first and last pixels keep their places. */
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
        if (Dispatch.isDeferred() && this == NEAREST) {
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
        float[] source = Values.reals(x);
        float[] target = new float[source.length / from * size];
        for (int line = 0; line < target.length / run; line++) {
            for (Tap tap : taps.get(line % size)) {
                int start = (line / size * from + tap.source) * run;
                for (int i = 0; i < run; i++) {
                    target[line * run + i] += tap.weight * source[start + i];
                }
            }
        }
        return x.getManager().create(target, Shape.update(x.getShape(), along, size));
    }

    private List<Tap> taps(int position, int from, int to, boolean corners) {
        int first = (int) ((long) position * from / to);
        double place =
                corners
                        ? position * (from - 1.0) / Math.max(1, to - 1)
                        : (position + 0.5) * from / to - 0.5;
        int before = (int) Math.floor(place);
        int end = (int) (((position + 1L) * from + to - 1) / to);
        IntStream sources =
                switch (this) {
                    case NEAREST -> IntStream.of(first);
                    case LINEAR -> IntStream.of(before, before + 1);
                    case AREA -> IntStream.range(first, end);
                    case CUBIC -> IntStream.range(before - 1, before + 3);
                };
        return sources.mapToObj(
                        i ->
                                new Tap(
                                        Math.max(0, Math.min(i, from - 1)),
                                        (float) weight(Math.abs(i - place), end - first)))
                .toList();
    }

    private double weight(double distance, int covered) {
        double a = CUBIC_SHARPNESS;
        return switch (this) {
            case NEAREST -> 1;
            case LINEAR -> 1 - distance;
            case AREA -> 1.0 / covered;
            case CUBIC ->
                    distance <= 1
                            ? 1 + distance * distance * ((a + 2) * distance - a - 3)
                            : a * (distance - 1) * (distance - 2) * (distance - 2);
        };
    }
}
