package dev.trainbridge.nn.convolutional;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.io.DataInputStream;
import java.io.IOException;

/**
 * A convolution over input of shape (rows, channels, ...). The channels are taken from the input.
 */
public abstract class Convolution extends AbstractBlock {
    private final Window window;
    private final int filters;
    private final int groups;
    private final Parameter weight;
    private final Parameter bias;

    @SuppressWarnings("this-escape")
    Convolution(ConvolutionBuilder<?> builder) {
        super((byte) 3);
        window =
                window(
                        builder.axes,
                        Settings.required("setKernelShape", builder.kernel),
                        builder.stride,
                        builder.padding,
                        builder.dilation);
        filters = (int) Settings.positive("setFilters", builder.filters);
        groups = (int) Settings.positive("optGroups", builder.groups);
        weight =
                addParameter(
                        Parameter.builder()
                                .setName("weight")
                                .setType(Parameter.Type.WEIGHT)
                                .build());
        bias =
                builder.bias
                        ? addParameter(
                                Parameter.builder()
                                        .setName("bias")
                                        .setType(Parameter.Type.BIAS)
                                        .build())
                        : null;
    }

    /** Makes a window, in which a null setting takes its default. */
    static Window window(int axes, Shape kernel, Shape stride, Shape padding, Shape dilation) {
        Shape ones = Window.all(axes, 1);
        return new Window(
                        kernel,
                        stride == null ? ones : stride,
                        padding == null ? Window.all(axes, 0) : padding,
                        dilation == null ? ones : dilation,
                        Window.Rounding.DOWN,
                        false)
                .over(axes);
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return new NDList(
                window.convolve(
                        inputs.singletonOrThrow(),
                        weight.getArray(),
                        bias == null ? null : bias.getArray(),
                        groups));
    }

    @Override
    protected void prepare(Shape[] inputs) {
        getOutputShapes(inputs); // Checks the rank.
        weight.setShape(new Shape(filters, inputs[0].get(1) / groups).addAll(window.kernel()));
        if (bias != null) {
            bias.setShape(new Shape(filters));
        }
    }

    @Override
    public void loadMetadata(byte loadVersion, DataInputStream is)
            throws IOException, MalformedModelException {
        super.loadMetadata(loadVersion, is);
        prepare(inputShapes);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputs) {
        return new Shape[] {window.outputShape(inputs[0], filters)};
    }

    /** The settings of a convolution. By default it has a bias, a stride of 1 and no padding. */
    public abstract static class ConvolutionBuilder<T extends ConvolutionBuilder<T>> {
        private final int axes;
        private Shape kernel;
        private Shape stride;
        private Shape padding;
        private Shape dilation;
        private int filters;
        private int groups = 1;
        private boolean bias = true;

        ConvolutionBuilder(int axes) {
            this.axes = axes;
        }

        public T setKernelShape(Shape kernel) {
            this.kernel = kernel;
            return self();
        }

        public T optStride(Shape stride) {
            this.stride = stride;
            return self();
        }

        public T optPadding(Shape padding) {
            this.padding = padding;
            return self();
        }

        public T optDilation(Shape dilation) {
            this.dilation = dilation;
            return self();
        }

        public T setFilters(int filters) {
            this.filters = filters;
            return self();
        }

        public T optGroups(int groups) {
            this.groups = groups;
            return self();
        }

        public T optBias(boolean bias) {
            this.bias = bias;
            return self();
        }

        protected abstract T self();
    }
}
