package dev.trainbridge.nn.core;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.params.Encoding;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.util.Map;

/** {@code x * transpose(weight) + bias} on the last axis, whose size is taken from the input. */
public class Linear extends AbstractBlock {
    private final long units;
    private final Parameter weight;
    private final Parameter bias;

    @SuppressWarnings("this-escape")
    protected Linear(Builder builder) {
        super((byte) 4);
        units = builder.units;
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

    public static Builder builder() {
        return new Builder();
    }

    public static NDList linear(NDArray input, NDArray weight) {
        return linear(input, weight, null);
    }

    /** Applies a weight of shape (units, inputs), and a bias unless it is null. */
    public static NDList linear(NDArray input, NDArray weight, NDArray bias) {
        Shape shape = input.getShape();
        if (shape.isScalar()
                || weight.getShape().dimension() != 2
                || shape.tail() != weight.size(1)) {
            throw new DataException(
                    "A Linear layer with a weight of shape "
                            + weight.getShape()
                            + " was given an input of shape "
                            + shape
                            + ". Their last axes must agree: check the data against the shape given"
                            + " to initialize.");
        }
        NDArray x = input.toType(weight.getDataType(), false);
        Object[] operands =
                bias == null ? new Object[] {x, weight} : new Object[] {x, weight, bias};
        return new NDList(
                Dispatch.apply(
                        "linear",
                        shape.slice(0, -1).add(weight.size(0)),
                        x.getDataType(),
                        Map.of(),
                        operands));
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return linear(
                inputs.singletonOrThrow(),
                weight.getArray(),
                bias == null ? null : bias.getArray());
    }

    @Override
    public void prepare(Shape[] inputShapes) {
        weight.setShape(new Shape(units, inputShapes[0].tail()));
        if (bias != null) {
            bias.setShape(new Shape(units));
        }
    }

    @Override
    protected void saveMetadata(DataOutputStream os) throws IOException {
        os.writeLong(units);
        os.writeLong(weight.getShape().tail());
        Encoding.writeShape(os, getInputShapes()[0].slice(0, -1));
    }

    @Override
    public void loadMetadata(byte loadVersion, DataInputStream is)
            throws IOException, MalformedModelException {
        Encoding.requireVersion(this, version, loadVersion);
        is.readLong(); // The units, which the weight's shape repeats.
        long features = is.readLong();
        Shape[] shapes = {Encoding.readShape(is).add(features)};
        inputShapes = isInitialized() ? inputShapes : shapes;
        prepare(inputShapes);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputs) {
        return new Shape[] {inputs[0].slice(0, -1).add(units)};
    }

    /** Builds a {@link Linear}. */
    public static class Builder {
        private long units;
        private boolean bias = true;

        protected Builder() {}

        public Builder setUnits(long units) {
            this.units = units;
            return this;
        }

        public Builder optBias(boolean bias) {
            this.bias = bias;
            return this;
        }

        public Linear build() {
            Settings.positive("setUnits", units);
            return new Linear(this);
        }
    }
}
