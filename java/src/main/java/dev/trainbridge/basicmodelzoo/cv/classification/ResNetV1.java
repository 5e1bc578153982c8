package dev.trainbridge.basicmodelzoo.cv.classification;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Blocks;
import dev.trainbridge.nn.ParallelBlock;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.convolutional.Conv2d;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.BatchNorm;
import dev.trainbridge.nn.pooling.Pool;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;
import java.util.function.Function;

/** The residual networks of He et al. (2015), layer for layer as DJL lays them out. */
public final class ResNetV1 {
    private static final Map<Integer, List<Integer>> UNITS_BY_DEPTH =
            Map.of(
                    18,
                    List.of(2, 2, 2, 2),
                    34,
                    List.of(3, 4, 6, 3),
                    50,
                    List.of(3, 4, 6, 3),
                    101,
                    List.of(3, 4, 23, 3),
                    152,
                    List.of(3, 8, 36, 3),
                    200,
                    List.of(3, 24, 36, 3),
                    269,
                    List.of(3, 30, 48, 8));

    private ResNetV1() {}

    public static Builder builder() {
        return new Builder();
    }

    /** Makes one unit. Unless its input has its output's shape, the shortcut is a convolution. */
    public static Block residualUnit(
            int numFilters,
            Shape stride,
            boolean dimMatch,
            boolean bottleneck,
            float batchNormMomentum) {
        Shape still = new Shape(1, 1);
        Function<Float, Block> norm = epsilon -> norm(epsilon, batchNormMomentum);
        SequentialBlock path = new SequentialBlock();
        if (bottleneck) {
            path.addAll(
                    convolution(1, numFilters / 4, stride, true),
                    norm.apply(1e-5f),
                    Activation.reluBlock());
            path.addAll(
                    convolution(3, numFilters / 4, still, false),
                    norm.apply(2e-5f),
                    Activation.reluBlock());
            path.addAll(convolution(1, numFilters, still, true), norm.apply(1e-5f));
        } else {
            path.addAll(
                    convolution(3, numFilters, stride, false),
                    norm.apply(1e-5f),
                    Activation.reluBlock());
            path.addAll(convolution(3, numFilters, still, false), norm.apply(1e-5f));
        }
        List<Block> shortcut =
                dimMatch
                        ? List.of(Blocks.identityBlock())
                        : List.of(convolution(1, numFilters, stride, false), norm.apply(1e-5f));
        return new ParallelBlock(
                both -> new NDList(Activation.relu(both.get(0).head().add(both.get(1).head()))),
                List.of(path, new SequentialBlock().addAll(shortcut)));
    }

    private static Block convolution(int size, int filters, Shape stride, boolean bias) {
        return Conv2d.builder()
                .setKernelShape(new Shape(size, size))
                .optPadding(new Shape(size / 2, size / 2))
                .setFilters(filters)
                .optStride(stride)
                .optBias(bias)
                .build();
    }

    private static Block norm(float epsilon, float momentum) {
        return BatchNorm.builder().optEpsilon(epsilon).optMomentum(momentum).build();
    }

    /** Builds a network. Images up to 28 high get three stages, and larger ones four. */
    public static final class Builder {
        private static final int FIRST_SMALL_BOTTLENECK = 164;

        private int layers;
        private long outSize;
        private float momentum = 0.9f;
        private Shape imageShape;

        Builder() {}

        public Builder setNumLayers(int layers) {
            this.layers = layers;
            return this;
        }

        public Builder setOutSize(long outSize) {
            this.outSize = outSize;
            return this;
        }

        public Builder optBatchNormMomentum(float momentum) {
            this.momentum = momentum;
            return this;
        }

        public Builder setImageShape(Shape imageShape) {
            this.imageShape = imageShape;
            return this;
        }

        public SequentialBlock build() {
            long height = Settings.required("setImageShape", imageShape).get(1);
            boolean small = height <= 28;
            boolean bottleneck = !small || layers >= FIRST_SMALL_BOTTLENECK;
            int stem = small ? 16 : 64;
            int filters = layers >= (small ? FIRST_SMALL_BOTTLENECK : 50) ? 4 * stem : stem;
            SequentialBlock network = new SequentialBlock();
            if (height <= 32) {
                network.add(convolution(3, stem, new Shape(1, 1), false));
            } else {
                network.addAll(
                        convolution(7, stem, new Shape(2, 2), false),
                        norm(2e-5f, momentum),
                        Activation.reluBlock());
                network.add(Pool.maxPool2dBlock(new Shape(3, 3), new Shape(2, 2), new Shape(1, 1)));
            }
            List<Integer> stages = unitsPerStage(small, bottleneck);
            for (int stage = 0; stage < stages.size(); stage++) {
                for (int unit = 0; unit < stages.get(stage); unit++) {
                    Shape stride = Window.all(2, stage > 0 && unit == 0 ? 2 : 1);
                    network.add(
                            residualUnit(filters << stage, stride, unit > 0, bottleneck, momentum));
                }
            }
            return network.addAll(
                    Pool.globalAvgPool2dBlock(),
                    Blocks.batchFlattenBlock(),
                    Linear.builder().setUnits(outSize).build(),
                    Blocks.batchFlattenBlock());
        }

        private List<Integer> unitsPerStage(boolean small, boolean bottleneck) {
            int layersPerRound = bottleneck ? 9 : 6;
            if (small && layers > 2 && (layers - 2) % layersPerRound == 0) {
                return Collections.nCopies(3, (layers - 2) / layersPerRound);
            }
            if (!small && UNITS_BY_DEPTH.containsKey(layers)) {
                return UNITS_BY_DEPTH.get(layers);
            }
            throw new IllegalArgumentException(
                    "There is no ResNet of "
                            + layers
                            + " layers for images of shape "
                            + imageShape
                            + ". Use "
                            + (small
                                    ? "6n + 2 layers, or from 164 on 9n + 2."
                                    : "one of " + new TreeSet<>(UNITS_BY_DEPTH.keySet()) + "."));
        }
    }
}
