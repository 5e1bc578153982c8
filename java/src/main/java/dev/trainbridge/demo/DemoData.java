package dev.trainbridge.demo;

import dev.trainbridge.internal.data.IdxImages;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import java.util.zip.GZIPInputStream;

/** The images that the demo learns from, and those that it is judged on. */
record DemoData(
        String description,
        RandomAccessDataset train,
        Dataset validation,
        int pixels,
        int classes) {
    private static final int BATCH_SIZE = 64;
    private static final int DIGIT_PIXELS = 64;

    /** Loads the UCI handwritten digits from the jar, and holds every fifth one out. */
    static DemoData digits(NDManager manager) throws IOException {
        List<int[]> rows;
        try (InputStream csv =
                new GZIPInputStream(DemoData.class.getResourceAsStream("digits.csv.gz"))) {
            rows =
                    new String(csv.readAllBytes(), StandardCharsets.US_ASCII)
                            .lines()
                            .map(
                                    line ->
                                            Stream.of(line.split(","))
                                                    .mapToInt(Integer::parseInt)
                                                    .toArray())
                            .toList();
        }
        int[][] images =
                rows.stream().map(row -> Arrays.copyOf(row, DIGIT_PIXELS)).toArray(int[][]::new);
        int[] labels = rows.stream().mapToInt(row -> row[DIGIT_PIXELS]).toArray();
        ArrayDataset all = dataset(manager.create(images).div(16), manager.create(labels));
        Map<Boolean, List<Long>> heldOut =
                LongStream.range(0, rows.size())
                        .boxed()
                        .collect(Collectors.partitioningBy(row -> row % 5 == 0));
        return new DemoData(
                rows.size() + " handwritten digits",
                all.subDataset(heldOut.get(false)),
                all.subDataset(heldOut.get(true)),
                DIGIT_PIXELS,
                10);
    }

    /** Loads the train and t10k files of a folder in MNIST's format. */
    static DemoData mnistFormat(NDManager manager, Path folder) throws IOException {
        IdxImages train = IdxImages.read(folder, "train");
        IdxImages test = IdxImages.read(folder, "t10k");
        int highest =
                IntStream.range(0, train.labels().length)
                        .map(i -> Byte.toUnsignedInt(train.labels()[i]))
                        .max()
                        .orElseThrow();
        return new DemoData(
                train.labels().length + " images from " + folder,
                dataset(manager, train),
                dataset(manager, test),
                train.height() * train.width(),
                highest + 1);
    }

    int stepsPerEpoch() {
        return (int) ((train.size() + BATCH_SIZE - 1) / BATCH_SIZE);
    }

    private static ArrayDataset dataset(NDManager manager, IdxImages images) {
        int count = images.labels().length;
        NDArray pixels =
                manager.create(
                        ByteBuffer.wrap(images.pixels()),
                        new Shape(count, images.pixels().length / count),
                        DataType.UINT8);
        try (NDArray reals = pixels.toType(DataType.FLOAT32, false)) {
            return dataset(
                    reals.div(255),
                    manager.create(
                            ByteBuffer.wrap(images.labels()), new Shape(count), DataType.UINT8));
        }
    }

    private static ArrayDataset dataset(NDArray images, NDArray labels) {
        return new ArrayDataset.Builder()
                .setData(images)
                .optLabels(labels)
                .setSampling(BATCH_SIZE, true)
                .build();
    }
}
