package dev.trainbridge.djl.array;

import static dev.trainbridge.djl.array.DjlManager.unwrap;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.ops.Functions;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.internal.ops.Window.Rounding;
import java.util.stream.IntStream;

/** The part of {@link DjlArrayEx} for pools and convolutions. */
abstract class SlidingLayers extends Layers {
    SlidingLayers(DjlArray array) {
        super(array);
    }

    @Override
    public NDArray maxPool(Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return array.map(x -> pool(kernelShape, stride, padding, ceilMode, false).pool(x, false));
    }

    @Override
    public NDArray avgPool(
            Shape kernelShape,
            Shape stride,
            Shape padding,
            boolean ceilMode,
            boolean countIncludePad) {
        return array.map(
                x -> pool(kernelShape, stride, padding, ceilMode, countIncludePad).pool(x, true));
    }

    @Override
    public NDArray lpPool(
            float normType, Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return array.map(
                x -> pool(kernelShape, stride, padding, ceilMode, true).powerPool(x, normType));
    }

    @Override
    public NDArray globalMaxPool() {
        // A pool gives a tie's gradient to one element. MXNet's max would give it to each.
        Shape all = array.getShape().slice(spatialAxes()[0]);
        return array.map(
                x ->
                        pool(all, all, null, false, false)
                                .pool(x, false)
                                .reshape(x.getShape().slice(0, 2)));
    }

    @Override
    public NDArray globalAvgPool() {
        return array.map(x -> x.mean(spatialAxes()));
    }

    @Override
    public NDArray globalLpPool(float normType) {
        return array.map(x -> Functions.root(x.pow(normType).sum(spatialAxes()), normType));
    }

    @Override
    public NDList convolution(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape dilation,
            int groups) {
        return layer(
                () ->
                        sliding(weight, stride, padding, dilation)
                                .convolve(unwrap(input), unwrap(weight), unwrap(bias), groups));
    }

    @Override
    public NDList deconvolution(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape outPadding,
            Shape dilation,
            int groups) {
        Window window = sliding(weight, stride, padding, dilation);
        dev.trainbridge.ndarray.types.Shape extra =
                sizes(outPadding, window.kernel().dimension(), 0);
        return layer(
                () ->
                        window.spread(
                                unwrap(input),
                                channelsFirst(unwrap(weight), input.size(1), groups),
                                unwrap(bias),
                                groups,
                                extra));
    }

    private int[] spatialAxes() {
        int rank = array.getShape().dimension();
        Settings.check(
                rank > 2,
                "A global pool was given an input of shape "
                        + array.getShape()
                        + ". Give it rows, channels and at least one more axis.");
        return IntStream.range(2, rank).toArray();
    }

    /**
     * DJL's blocks make a weight of shape (filters, channels / groups, kernel), which its one
     * engine with this operation reads as (channels, filters / groups, kernel). Where both readings
     * fit, so do we.
     */
    private static dev.trainbridge.ndarray.NDArray channelsFirst(
            dev.trainbridge.ndarray.NDArray weight, long channels, int groups) {
        if (weight.size(0) == channels
                || weight.size(1) * groups != channels
                || weight.size(0) % groups != 0) {
            return weight;
        }
        dev.trainbridge.ndarray.types.Shape kernel = weight.getShape().slice(2);
        return weight.reshape(groups, weight.size(0) / groups, weight.size(1), -1)
                .swapAxes(1, 2)
                .reshape(new dev.trainbridge.ndarray.types.Shape(channels, -1).addAll(kernel));
    }

    private static Window sliding(NDArray weight, Shape stride, Shape padding, Shape dilation) {
        int axes = weight.getShape().dimension() - 2;
        Settings.check(
                axes >= 1 && axes <= 3,
                "A convolution's weight has the shape "
                        + weight.getShape()
                        + ". Give it 3 to 5 axes.");
        return new Window(
                        unwrap(weight).getShape().slice(2),
                        sizes(stride, axes, 1),
                        sizes(padding, axes, 0),
                        sizes(dilation, axes, 1),
                        Rounding.DOWN,
                        false)
                .over(axes);
    }

    private Window pool(
            Shape kernel, Shape stride, Shape padding, boolean ceil, boolean countPadding) {
        Rounding up = array.followsMxnet() ? Rounding.UP_PAST_THE_END : Rounding.UP;
        int axes = kernel.dimension();
        return new Window(
                        Types.ours(kernel),
                        sizes(stride, axes, 1),
                        sizes(padding, axes, 0),
                        Window.all(axes, 1),
                        ceil ? up : Rounding.DOWN,
                        countPadding)
                .over(axes);
    }

    private static dev.trainbridge.ndarray.types.Shape sizes(
            Shape given, int axes, long otherwise) {
        return given == null ? Window.all(axes, otherwise) : Types.ours(given);
    }
}
