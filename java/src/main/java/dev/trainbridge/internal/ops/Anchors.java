package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/**
 * The default boxes of a single-shot detector. A box is its left, top, right and bottom. All of
 * this is done on the host, and none of it has a gradient.
 */
public final class Anchors {
    private static final float[] SCALES = {0.1f, 0.1f, 0.2f, 0.2f}; // Of a box's four offsets.
    private static final int LABEL = 5; // A class and a box.
    private static final int DETECTION = 6; // A class, a score and a box.

    private final NDManager manager;
    private final Box[] boxes;

    /** Which of the anchors that match nothing are taught as background. A ratio of 0 takes all. */
    public record Mining(float ratio, float mostOverlap, int atLeast, float ignoreLabel) {}

    /** Which detections give way to a better one that they overlap. */
    public record Suppression(float overlap, boolean acrossClasses, int atMost) {}

    private record Box(float left, float top, float right, float bottom) {
        static Box at(float[] values, int start) {
            return new Box(values[start], values[start + 1], values[start + 2], values[start + 3]);
        }

        static Box around(float x, float y, float width, float height, boolean clip) {
            float[] edges = {x - width / 2, y - height / 2, x + width / 2, y + height / 2};
            for (int i = 0; clip && i < edges.length; i++) {
                edges[i] = Math.max(0, Math.min(1, edges[i]));
            }
            return at(edges, 0);
        }

        float width() {
            return right - left;
        }

        float height() {
            return bottom - top;
        }

        float x() {
            return (left + right) / 2;
        }

        float y() {
            return (top + bottom) / 2;
        }

        /** Returns the intersection over the union. */
        float overlap(Box other) {
            float shared =
                    Math.max(0, Math.min(right, other.right) - Math.max(left, other.left))
                            * Math.max(
                                    0, Math.min(bottom, other.bottom) - Math.max(top, other.top));
            float union = width() * height() + other.width() * other.height() - shared;
            return union > 0 ? shared / union : 0;
        }

        void putOffsetsTo(Box other, FloatBuffer target) {
            target.put((other.x() - x()) / width() / SCALES[0])
                    .put((other.y() - y()) / height() / SCALES[1])
                    .put((float) Math.log(other.width() / width()) / SCALES[2])
                    .put((float) Math.log(other.height() / height()) / SCALES[3]);
        }

        Box movedBy(float[] offsets, int start, boolean clip) {
            return around(
                    x() + offsets[start] * SCALES[0] * width(),
                    y() + offsets[start + 1] * SCALES[1] * height(),
                    width() * (float) Math.exp(offsets[start + 2] * SCALES[2]),
                    height() * (float) Math.exp(offsets[start + 3] * SCALES[3]),
                    clip);
        }

        void putInto(FloatBuffer target) {
            target.put(left).put(top).put(right).put(bottom);
        }
    }

    private record Detection(int kind, float score, Box box) {}

    /** Reads an array of shape (1, anchors, 4). */
    public Anchors(NDArray anchors) {
        require(anchors, "anchors", 1, -1, 4);
        float[] edges = Values.reals(anchors);
        manager = anchors.getManager();
        boxes =
                IntStream.range(0, edges.length / 4)
                        .mapToObj(i -> Box.at(edges, 4 * i))
                        .toArray(Box[]::new);
    }

    /**
     * Puts boxes on each pixel of a feature map: every size at the first ratio, and then the other
     * ratios at the first size. Steps and offsets are down and then across.
     */
    public static NDArray over(
            NDArray features,
            List<Float> sizes,
            List<Float> ratios,
            List<Float> steps,
            List<Float> offsets,
            boolean clip) {
        require(features, "features", -1, -1, -1, -1);
        int height = (int) features.size(2);
        int width = (int) features.size(3);
        boolean given = steps.get(0) > 0 && steps.get(1) > 0;
        int each = sizes.size() + ratios.size() - 1;
        FloatBuffer edges = FloatBuffer.allocate(height * width * each * 4);
        for (int pixel = 0; pixel < height * width; pixel++) {
            float y = (pixel / width + offsets.get(0)) * (given ? steps.get(0) : 1f / height);
            float x = (pixel % width + offsets.get(1)) * (given ? steps.get(1) : 1f / width);
            for (int i = 0; i < each; i++) {
                float size = sizes.get(i < sizes.size() ? i : 0);
                float stretch = (float) Math.sqrt(ratios.get(Math.max(0, i - sizes.size() + 1)));
                Box.around(x, y, size * height / width * stretch, size / stretch, clip)
                        .putInto(edges);
            }
        }
        return features.getManager().create(edges.array(), new Shape(1, edges.capacity() / 4, 4));
    }

    /**
     * Returns what each anchor should predict: its offsets, a mask for them, and its class, in
     * which 0 is the background. An image's labels end at a class of -1.
     */
    public NDList targets(NDArray labels, NDArray logits, float leastOverlap, Mining mining) {
        require(labels, "labels", -1, -1, -1);
        int rows = (int) labels.size(0);
        int width = (int) labels.size(2);
        require(labels, "labels", rows, -1, Math.max(LABEL, width));
        require(logits, "class predictions", rows, -1, boxes.length);
        float[] given = Values.reals(labels);
        float[] scores = mining.ratio > 0 ? Values.reals(logits) : null;
        float[] offsets = new float[rows * boxes.length * 4];
        float[] mask = new float[offsets.length];
        float[] classes = new float[rows * boxes.length];
        Arrays.fill(classes, mining.ignoreLabel);
        for (int row = 0; row < rows; row++) {
            int first = row * given.length / rows;
            Box[] objects =
                    IntStream.range(0, (int) labels.size(1))
                            .map(i -> first + i * width)
                            .takeWhile(start -> given[start] != -1)
                            .mapToObj(start -> Box.at(given, start + 1))
                            .toArray(Box[]::new);
            if (objects.length == 0) {
                continue;
            }
            int[] matches = match(objects, leastOverlap);
            for (int i = 0; i < boxes.length; i++) {
                int at = row * boxes.length + i;
                if (matches[i] >= 0) {
                    classes[at] = given[first + matches[i] * width] + 1;
                    boxes[i].putOffsetsTo(
                            objects[matches[i]], FloatBuffer.wrap(offsets, 4 * at, 4));
                    Arrays.fill(mask, 4 * at, 4 * at + 4, 1);
                }
            }
            IntStream unmatched = IntStream.range(0, boxes.length).filter(i -> matches[i] < 0);
            if (scores != null) {
                int each = scores.length / rows;
                unmatched =
                        hardest(
                                unmatched.toArray(),
                                objects,
                                Arrays.copyOfRange(scores, row * each, (row + 1) * each),
                                mining);
            }
            for (int i : unmatched.toArray()) {
                classes[row * boxes.length + i] = 0;
            }
        }
        Shape shape = new Shape(rows, boxes.length * 4L);
        return new NDList(
                manager.create(offsets, shape),
                manager.create(mask, shape),
                manager.create(classes, new Shape(rows, boxes.length)));
    }

    /** Returns a class, a score and a box for each anchor, best first. Class -1 is no detection. */
    public NDArray detect(
            NDArray probabilities,
            NDArray offsets,
            boolean clip,
            float leastScore,
            Suppression suppression) {
        require(probabilities, "class probabilities", -1, -1, boxes.length);
        int rows = (int) probabilities.size(0);
        int kinds = (int) probabilities.size(1);
        require(offsets, "box predictions", rows, boxes.length * 4L);
        float[] scores = Values.reals(probabilities);
        float[] moves = Values.reals(offsets);
        float[] result = new float[rows * boxes.length * DETECTION];
        Arrays.fill(result, -1);
        for (int row = 0; row < rows; row++) {
            List<Detection> found = new ArrayList<>();
            for (int i = 0; i < boxes.length; i++) {
                int at = row * kinds * boxes.length + i;
                int best = 1;
                for (int kind = 2; kind < kinds; kind++) {
                    best =
                            scores[at + kind * boxes.length] > scores[at + best * boxes.length]
                                    ? kind
                                    : best;
                }
                if (kinds > 1 && scores[at + best * boxes.length] >= leastScore) {
                    found.add(
                            new Detection(
                                    best - 1,
                                    scores[at + best * boxes.length],
                                    boxes[i].movedBy(moves, 4 * (row * boxes.length + i), clip)));
                }
            }
            report(
                    found,
                    suppression,
                    FloatBuffer.wrap(result).position(row * boxes.length * DETECTION));
        }
        return manager.create(result, new Shape(rows, boxes.length, DETECTION));
    }

    private static void report(List<Detection> found, Suppression suppression, FloatBuffer target) {
        boolean suppresses = suppression.overlap > 0 && suppression.overlap <= 1;
        if (suppresses) {
            found.sort(Comparator.comparingDouble(each -> -each.score));
        }
        List<Detection> kept = new ArrayList<>();
        for (int rank = 0; rank < found.size(); rank++) {
            Detection next = found.get(rank);
            boolean dropped =
                    suppresses
                            && (suppression.atMost > 0 && rank >= suppression.atMost
                                    || kept.stream()
                                            .anyMatch(
                                                    better ->
                                                            (suppression.acrossClasses
                                                                            || better.kind
                                                                                    == next.kind)
                                                                    && better.box.overlap(next.box)
                                                                            >= suppression
                                                                                    .overlap));
            if (!dropped) {
                kept.add(next);
            }
            next.box.putInto(target.put(dropped ? -1 : next.kind).put(next.score));
        }
    }

    /**
     * Returns each anchor's object, or -1. First each object takes the best anchor that is left.
     */
    private int[] match(Box[] objects, float leastOverlap) {
        float[] overlaps = new float[boxes.length * objects.length];
        for (int pair = 0; pair < overlaps.length; pair++) {
            overlaps[pair] = boxes[pair / objects.length].overlap(objects[pair % objects.length]);
        }
        int[] matches = new int[boxes.length];
        Arrays.fill(matches, -1);
        boolean[] placed = new boolean[objects.length];
        for (int round = 0; round < objects.length; round++) {
            int best = -1;
            for (int pair = 0; pair < overlaps.length; pair++) {
                if (overlaps[pair] > (best < 0 ? 1e-6f : overlaps[best])
                        && matches[pair / objects.length] < 0
                        && !placed[pair % objects.length]) {
                    best = pair;
                }
            }
            if (best >= 0) {
                matches[best / objects.length] = best % objects.length;
                placed[best % objects.length] = true;
            }
        }
        for (int i = 0; leastOverlap > 0 && i < boxes.length; i++) {
            float most = matches[i] < 0 ? leastOverlap : Float.POSITIVE_INFINITY;
            for (int object = 0; object < objects.length; object++) {
                if (overlaps[i * objects.length + object] > most) {
                    most = overlaps[i * objects.length + object];
                    matches[i] = object;
                }
            }
        }
        return matches;
    }

    /** Returns the anchors, far from any object, that are least sure of being background. */
    private IntStream hardest(int[] unmatched, Box[] objects, float[] logits, Mining mining) {
        double[] odds = new double[boxes.length]; // Against the background.
        for (int i = boxes.length; i < logits.length; i++) {
            odds[i % boxes.length] += Math.exp(logits[i] - logits[i % boxes.length]);
        }
        return IntStream.of(unmatched)
                .filter(
                        i ->
                                Stream.of(objects)
                                        .allMatch(
                                                object ->
                                                        boxes[i].overlap(object)
                                                                < mining.mostOverlap))
                .boxed()
                .sorted(Comparator.comparingDouble(i -> -odds[i]))
                .limit(
                        Math.max(
                                mining.atLeast,
                                (long) ((boxes.length - unmatched.length) * mining.ratio)))
                .mapToInt(i -> i);
    }

    private static void require(NDArray array, String name, long... sizes) {
        if (array.getShape().dimension() != sizes.length
                || IntStream.range(0, sizes.length)
                        .anyMatch(axis -> sizes[axis] >= 0 && sizes[axis] != array.size(axis))) {
            throw new DataException(
                    "The "
                            + name
                            + " have the shape "
                            + array.getShape()
                            + ". Give "
                            + new Shape(sizes)
                            + ", where -1 is any size.");
        }
    }
}
