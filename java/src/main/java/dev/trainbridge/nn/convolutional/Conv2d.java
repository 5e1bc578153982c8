package dev.trainbridge.nn.convolutional;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;

/** A convolution over (rows, channels, height, width). */
public class Conv2d extends Convolution {
    Conv2d(Builder builder) {
        super(builder);
    }

    public static Builder builder() {
        return new Builder();
    }

    public static NDList conv2d(NDArray input, NDArray weight) {
        return conv2d(input, weight, null, null, null, null, 1);
    }

    public static NDList conv2d(NDArray input, NDArray weight, NDArray bias) {
        return conv2d(input, weight, bias, null, null, null, 1);
    }

    public static NDList conv2d(NDArray input, NDArray weight, NDArray bias, Shape stride) {
        return conv2d(input, weight, bias, stride, null, null, 1);
    }

    public static NDList conv2d(
            NDArray input, NDArray weight, NDArray bias, Shape stride, Shape padding) {
        return conv2d(input, weight, bias, stride, padding, null, 1);
    }

    public static NDList conv2d(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape dilation) {
        return conv2d(input, weight, bias, stride, padding, dilation, 1);
    }

    public static NDList conv2d(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape dilation,
            int groups) {
        return new NDList(
                window(2, weight.getShape().slice(2), stride, padding, dilation)
                        .convolve(input, weight, bias, groups));
    }

    /** Builds a {@link Conv2d}. */
    public static final class Builder extends ConvolutionBuilder<Builder> {
        Builder() {
            super(2);
        }

        public Conv2d build() {
            return new Conv2d(this);
        }

        @Override
        protected Builder self() {
            return this;
        }
    }
}
