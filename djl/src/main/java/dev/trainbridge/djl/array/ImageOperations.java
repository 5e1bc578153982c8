package dev.trainbridge.djl.array;

import static dev.trainbridge.internal.ops.Resampling.CUBIC;
import static dev.trainbridge.internal.ops.Resampling.LINEAR;
import static dev.trainbridge.internal.ops.Resampling.OPENCV_AREA;
import static dev.trainbridge.internal.ops.Resampling.OPENCV_NEAREST;
import static dev.trainbridge.internal.ops.Resampling.PYTORCH_AREA;
import static dev.trainbridge.internal.ops.Resampling.PYTORCH_NEAREST;
import static dev.trainbridge.internal.ops.Resampling.SMOOTH_CUBIC;
import static dev.trainbridge.internal.ops.Resampling.SMOOTH_LINEAR;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.data.Pixels;
import dev.trainbridge.internal.ops.Anchors;
import dev.trainbridge.internal.ops.ColorJitter;
import dev.trainbridge.internal.ops.Rearranging;
import dev.trainbridge.internal.ops.Resampling;
import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.IntToDoubleFunction;

/**
 * The part of {@link DjlArrayEx} for images and the boxes in them. Images are (height, width,
 * channels).
 */
abstract class ImageOperations extends Updates {
    // By the ordinal of an Image.Interpolation. DJL's MXNet engine has the last two swapped.
    private static final List<Resampling> ON_MXNET =
            List.of(OPENCV_NEAREST, LINEAR, OPENCV_AREA, CUBIC);
    private static final List<Resampling> ON_PYTORCH =
            List.of(PYTORCH_NEAREST, SMOOTH_LINEAR, PYTORCH_AREA, SMOOTH_CUBIC);
    private static final List<Resampling> BY_CORNERS =
            List.of(PYTORCH_NEAREST, LINEAR, PYTORCH_AREA, CUBIC);
    // A mean of whole pixels that is a whole number must not be cut off to the one below.
    private static final double SLACK_OF_A_MEAN = 1e-4;

    final DjlArray array;

    ImageOperations(DjlArray array) {
        this.array = array;
    }

    @Override
    public NDArray getArray() {
        return array;
    }

    // Our transforms work on the host, which is fastest for one record but cuts off gradients.

    @Override
    public NDArray toTensor() {
        return Dispatch.isDeferred()
                ? array.map(
                        x ->
                                Rearranging.toEnd(
                                        x.toType(
                                                        dev.trainbridge.ndarray.types.DataType
                                                                .FLOAT32,
                                                        false)
                                                .div(255),
                                        -3,
                                        -2))
                : array.result(
                        new dev.trainbridge.modality.cv.transform.ToTensor()
                                .transform(array.ours()));
    }

    @Override
    public NDArray normalize(float[] mean, float[] std) {
        if (Dispatch.isDeferred() || array.getDataType() == DataType.FLOAT64) {
            return array.map(x -> x.sub(perChannel(mean)).div(perChannel(std)));
        }
        return array.result(
                new dev.trainbridge.modality.cv.transform.Normalize(channels(mean), channels(std))
                        .transform(array.ours()));
    }

    @Override
    public NDArray resize(int width, int height, int interpolation) {
        dev.trainbridge.ndarray.NDArray image = array.ours();
        Pixels.imageShape(image, "(height, width, channels)");
        Resampling way = way(array.followsMxnet() ? ON_MXNET : ON_PYTORCH, interpolation);
        try (dev.trainbridge.ndarray.NDArray wide = way.resize(image, -2, width, false)) {
            return typed(way.resize(wide, -3, height, false), way);
        }
    }

    /** Only DJL's PyTorch engine has this one. It ignores the corners, which we heed. */
    @Override
    public NDArray interpolation(long[] size, int mode, boolean alignCorners) {
        Resampling way = way(alignCorners ? BY_CORNERS : ON_PYTORCH, mode);
        dev.trainbridge.ndarray.NDArray resized = array.ours();
        for (int i = size.length - 1; i >= 0; i--) {
            resized = way.resize(resized, i - size.length, Math.toIntExact(size[i]), alignCorners);
        }
        return typed(resized, way);
    }

    @Override
    public NDArray crop(int x, int y, int width, int height) {
        dev.trainbridge.ndarray.types.Shape image =
                Pixels.imageShape(array.ours(), "(height, width, channels)");
        Settings.check(
                x >= 0 && y >= 0,
                "A crop cannot begin at ("
                        + x
                        + ", "
                        + y
                        + "), outside an image of shape "
                        + image
                        + ".");
        return array.get("..., {}:{}, {}:{}, :", y, y + height, x, x + width);
    }

    @Override
    public NDArray randomFlipLeftRight() {
        return flipByChance(-2);
    }

    @Override
    public NDArray randomFlipTopBottom() {
        return flipByChance(-3);
    }

    @Override
    public NDArray randomBrightness(float brightness) {
        return array.result(ColorJitter.brightness(array.ours(), aroundOne(brightness)));
    }

    @Override
    public NDArray randomHue(float hue) {
        return array.result(
                isGrey() ? array.ours() : ColorJitter.hue(array.ours(), aroundOne(hue)));
    }

    @Override
    public NDArray randomColorJitter(
            float brightness, float contrast, float saturation, float hue) {
        float[] ranges = {brightness, contrast, isGrey() ? 0 : saturation, isGrey() ? 0 : hue};
        SplittableRandom random = Randomness.stream();
        dev.trainbridge.ndarray.NDArray image = array.ours();
        for (int change : Randomness.permutation(ranges.length, random.nextLong())) {
            if (ranges[change] > 0) {
                double amount = random.nextDouble(-ranges[change], ranges[change]);
                image =
                        switch (change) {
                            case 0 -> ColorJitter.brightness(image, 1 + amount);
                            case 1 -> ColorJitter.contrast(image, 1 + amount);
                            case 2 -> ColorJitter.saturation(image, 1 + amount);
                            default -> ColorJitter.hue(image, amount);
                        };
            }
        }
        return array.result(image);
    }

    @Override
    public NDList multiBoxPrior(
            List<Float> sizes,
            List<Float> ratios,
            List<Float> steps,
            List<Float> offsets,
            boolean clip) {
        return new NDList(
                array.result(Anchors.over(array.ours(), sizes, ratios, steps, offsets, clip)));
    }

    @Override
    public NDList multiBoxTarget(
            NDList inputs,
            float iouThreshold,
            float ignoreLabel,
            float negativeMiningRatio,
            float negativeMiningThreshold,
            int minNegativeSamples) {
        dev.trainbridge.ndarray.NDList given = DjlManager.unwrap(inputs);
        Anchors.Mining mining =
                new Anchors.Mining(
                        negativeMiningRatio,
                        negativeMiningThreshold,
                        minNegativeSamples,
                        ignoreLabel);
        return array.results(
                new Anchors(given.head())
                        .targets(given.get(1), given.get(2), iouThreshold, mining));
    }

    @Override
    public NDList multiBoxDetection(
            NDList inputs,
            boolean clip,
            float threshold,
            int backgroundId,
            float nmsThreshold,
            boolean forceSuppress,
            int nmsTopK) {
        Settings.check(
                backgroundId == 0,
                "The background's class is "
                        + backgroundId
                        + ". Make it 0, as MultiBoxTarget does.");
        dev.trainbridge.ndarray.NDList given = DjlManager.unwrap(inputs);
        Anchors.Suppression suppression =
                new Anchors.Suppression(nmsThreshold, forceSuppress, nmsTopK);
        return new NDList(
                array.result(
                        new Anchors(given.get(2))
                                .detect(given.head(), given.get(1), clip, threshold, suppression)));
    }

    private static Resampling way(List<Resampling> ways, int interpolation) {
        Settings.check(
                interpolation >= 0 && interpolation < ways.size(),
                "There is no interpolation "
                        + interpolation
                        + ". Give the ordinal of an Image.Interpolation.");
        return ways.get(interpolation);
    }

    private static double aroundOne(float range) {
        double least = Math.max(0, 1 - range);
        return least + (1 + range - least) * Randomness.stream().nextDouble();
    }

    /** MXNet rounds to whole numbers, and PyTorch cuts fractions off. */
    private NDArray typed(dev.trainbridge.ndarray.NDArray reals, Resampling way) {
        if (array.getDataType().isFloating()) {
            return array.result(reals);
        }
        try (reals) {
            float[] values = Values.reals(reals);
            double slack = way == PYTORCH_AREA ? SLACK_OF_A_MEAN : 0;
            IntToDoubleFunction pixel =
                    array.followsMxnet()
                            ? i -> Math.round(values[i])
                            : i -> (long) (values[i] + Math.copySign(slack, values[i]));
            return array.result(ColorJitter.like(array.ours(), reals.getShape(), pixel));
        }
    }

    private NDArray flipByChance(int axis) {
        Pixels.imageShape(array.ours(), "(height, width, channels)");
        return Randomness.stream().nextBoolean() ? array.flip(axis) : array.duplicate();
    }

    private boolean isGrey() {
        long channels = Pixels.imageShape(array.ours(), "(height, width, channels)").tail();
        Settings.check(
                channels == 1 || channels == 3,
                "An image of shape "
                        + array.getShape()
                        + " has neither 1 nor 3 channels last. Change its colours before"
                        + " ToTensor.");
        return channels == 1;
    }

    /** DJL gives three values for a grey image too. */
    private float[] channels(float[] values) {
        return array.ours().size(-3) == 1 ? Arrays.copyOf(values, 1) : values;
    }

    private dev.trainbridge.ndarray.NDArray perChannel(float[] values) {
        return array.ours().getManager().create(channels(values)).reshape(-1, 1, 1);
    }
}
