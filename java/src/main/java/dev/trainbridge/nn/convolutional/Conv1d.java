package dev.trainbridge.nn.convolutional;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;

/** A convolution over (rows, channels, width). */
public class Conv1d extends Convolution {
    Conv1d(Builder builder) {
        super(builder);
    }

    public static Builder builder() {
        return new Builder();
    }

    public static NDList conv1d(NDArray input, NDArray weight) {
        return conv1d(input, weight, null, null, null, null, 1);
    }

    public static NDList conv1d(NDArray input, NDArray weight, NDArray bias) {
        return conv1d(input, weight, bias, null, null, null, 1);
    }

    public static NDList conv1d(NDArray input, NDArray weight, NDArray bias, Shape stride) {
        return conv1d(input, weight, bias, stride, null, null, 1);
    }

    public static NDList conv1d(
            NDArray input, NDArray weight, NDArray bias, Shape stride, Shape padding) {
        return conv1d(input, weight, bias, stride, padding, null, 1);
    }

    public static NDList conv1d(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape dilation) {
        return conv1d(input, weight, bias, stride, padding, dilation, 1);
    }

    public static NDList conv1d(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape dilation,
            int groups) {
        return new NDList(
                window(1, weight.getShape().slice(2), stride, padding, dilation)
                        .convolve(input, weight, bias, groups));
    }

    /** Builds a {@link Conv1d}. */
    public static final class Builder extends ConvolutionBuilder<Builder> {
        Builder() {
            super(1);
        }

        public Conv1d build() {
            return new Conv1d(this);
        }

        @Override
        protected Builder self() {
            return this;
        }
    }
}
