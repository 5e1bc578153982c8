package dev.trainbridge.nn.pooling;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.LambdaBlock;
import java.util.stream.IntStream;

/**
 * Pools over (rows, channels, ...). The stride defaults to the kernel, and a mean counts padding. A
 * global pool gives (rows, channels).
 */
public final class Pool {
    private Pool() {}

    public static NDArray maxPool1d(
            NDArray input, Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return window(1, kernelShape, stride, padding, ceilMode, false).pool(input, false);
    }

    public static Block maxPool1dBlock(Shape kernelShape) {
        return maxPool1dBlock(kernelShape, kernelShape, Window.all(1, 0), false);
    }

    public static Block maxPool1dBlock(Shape kernelShape, Shape stride) {
        return maxPool1dBlock(kernelShape, stride, Window.all(1, 0), false);
    }

    public static Block maxPool1dBlock(Shape kernelShape, Shape stride, Shape padding) {
        return maxPool1dBlock(kernelShape, stride, padding, false);
    }

    public static Block maxPool1dBlock(
            Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return LambdaBlock.singleton(
                input -> maxPool1d(input, kernelShape, stride, padding, ceilMode), "maxPool1d");
    }

    public static NDArray globalMaxPool1d(NDArray input) {
        return input.max(spatialAxes(input, 1));
    }

    public static Block globalMaxPool1dBlock() {
        return LambdaBlock.singleton(Pool::globalMaxPool1d, "globalMaxPool1d");
    }

    public static NDArray avgPool1d(
            NDArray input,
            Shape kernelShape,
            Shape stride,
            Shape padding,
            boolean ceilMode,
            boolean countIncludePad) {
        return window(1, kernelShape, stride, padding, ceilMode, countIncludePad).pool(input, true);
    }

    public static Block avgPool1dBlock(Shape kernelShape) {
        return avgPool1dBlock(kernelShape, kernelShape, Window.all(1, 0), false, true);
    }

    public static Block avgPool1dBlock(Shape kernelShape, Shape stride) {
        return avgPool1dBlock(kernelShape, stride, Window.all(1, 0), false, true);
    }

    public static Block avgPool1dBlock(Shape kernelShape, Shape stride, Shape padding) {
        return avgPool1dBlock(kernelShape, stride, padding, false, true);
    }

    public static Block avgPool1dBlock(
            Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return avgPool1dBlock(kernelShape, stride, padding, ceilMode, true);
    }

    public static Block avgPool1dBlock(
            Shape kernelShape,
            Shape stride,
            Shape padding,
            boolean ceilMode,
            boolean countIncludePad) {
        return LambdaBlock.singleton(
                input -> avgPool1d(input, kernelShape, stride, padding, ceilMode, countIncludePad),
                "avgPool1d");
    }

    public static NDArray globalAvgPool1d(NDArray input) {
        return input.mean(spatialAxes(input, 1));
    }

    public static Block globalAvgPool1dBlock() {
        return LambdaBlock.singleton(Pool::globalAvgPool1d, "globalAvgPool1d");
    }

    public static NDArray maxPool2d(
            NDArray input, Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return window(2, kernelShape, stride, padding, ceilMode, false).pool(input, false);
    }

    public static Block maxPool2dBlock(Shape kernelShape) {
        return maxPool2dBlock(kernelShape, kernelShape, Window.all(2, 0), false);
    }

    public static Block maxPool2dBlock(Shape kernelShape, Shape stride) {
        return maxPool2dBlock(kernelShape, stride, Window.all(2, 0), false);
    }

    public static Block maxPool2dBlock(Shape kernelShape, Shape stride, Shape padding) {
        return maxPool2dBlock(kernelShape, stride, padding, false);
    }

    public static Block maxPool2dBlock(
            Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return LambdaBlock.singleton(
                input -> maxPool2d(input, kernelShape, stride, padding, ceilMode), "maxPool2d");
    }

    public static NDArray globalMaxPool2d(NDArray input) {
        return input.max(spatialAxes(input, 2));
    }

    public static Block globalMaxPool2dBlock() {
        return LambdaBlock.singleton(Pool::globalMaxPool2d, "globalMaxPool2d");
    }

    public static NDArray avgPool2d(
            NDArray input,
            Shape kernelShape,
            Shape stride,
            Shape padding,
            boolean ceilMode,
            boolean countIncludePad) {
        return window(2, kernelShape, stride, padding, ceilMode, countIncludePad).pool(input, true);
    }

    public static Block avgPool2dBlock(Shape kernelShape) {
        return avgPool2dBlock(kernelShape, kernelShape, Window.all(2, 0), false, true);
    }

    public static Block avgPool2dBlock(Shape kernelShape, Shape stride) {
        return avgPool2dBlock(kernelShape, stride, Window.all(2, 0), false, true);
    }

    public static Block avgPool2dBlock(Shape kernelShape, Shape stride, Shape padding) {
        return avgPool2dBlock(kernelShape, stride, padding, false, true);
    }

    public static Block avgPool2dBlock(
            Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return avgPool2dBlock(kernelShape, stride, padding, ceilMode, true);
    }

    public static Block avgPool2dBlock(
            Shape kernelShape,
            Shape stride,
            Shape padding,
            boolean ceilMode,
            boolean countIncludePad) {
        return LambdaBlock.singleton(
                input -> avgPool2d(input, kernelShape, stride, padding, ceilMode, countIncludePad),
                "avgPool2d");
    }

    public static NDArray globalAvgPool2d(NDArray input) {
        return input.mean(spatialAxes(input, 2));
    }

    public static Block globalAvgPool2dBlock() {
        return LambdaBlock.singleton(Pool::globalAvgPool2d, "globalAvgPool2d");
    }

    private static Window window(
            int axes,
            Shape kernel,
            Shape stride,
            Shape padding,
            boolean ceil,
            boolean countPadding) {
        Window.Rounding rounding = ceil ? Window.Rounding.UP : Window.Rounding.DOWN;
        return new Window(kernel, stride, padding, Window.all(axes, 1), rounding, countPadding)
                .over(axes);
    }

    private static int[] spatialAxes(NDArray input, int axes) {
        if (input.getShape().dimension() != axes + 2) {
            throw new DataException(
                    "A global pool over "
                            + axes
                            + " axes was given an input of shape "
                            + input.getShape()
                            + ". Give it rows and channels before those.");
        }
        return IntStream.range(2, axes + 2).toArray();
    }
}
