package dev.trainbridge.nn.norm;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.ops.Shapes;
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
import java.util.stream.IntStream;

/** Normalizes each row over all its axes, or over the last ones that are named. */
public class LayerNorm extends AbstractBlock {
    private final float epsilon;
    private final int[] axes;
    private final Parameter gamma;
    private final Parameter beta;

    @SuppressWarnings("this-escape")
    protected LayerNorm(Builder builder) {
        epsilon = builder.epsilon;
        axes = builder.axes;
        gamma =
                addParameter(
                        Parameter.builder()
                                .setName("gamma")
                                .setType(Parameter.Type.GAMMA)
                                .optRequiresGrad(builder.scale)
                                .build());
        beta =
                addParameter(
                        Parameter.builder()
                                .setName("beta")
                                .setType(Parameter.Type.BETA)
                                .optRequiresGrad(builder.center)
                                .build());
    }

    public static Builder builder() {
        return new Builder();
    }

    public static NDList layerNorm(
            NDArray input, Shape normalizedShape, NDArray gamma, NDArray beta, float eps) {
        Shape shape = input.getShape();
        int leading = shape.dimension() - normalizedShape.dimension();
        if (leading < 0 || !shape.slice(leading).equals(normalizedShape)) {
            throw new DataException(
                    "A LayerNorm of shape "
                            + normalizedShape
                            + " was given an input of shape "
                            + shape
                            + ". It must match the input's last axes.");
        }
        NDArray rows = input.toType(gamma.getDataType(), false).reshape(-1, normalizedShape.size());
        return new NDList(
                Dispatch.apply(
                                "layer_norm",
                                rows.getShape(),
                                rows.getDataType(),
                                Map.of("epsilon", eps),
                                rows,
                                gamma.flatten(),
                                beta.flatten())
                        .reshape(shape));
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return layerNorm(
                inputs.singletonOrThrow(),
                gamma.getShape(),
                gamma.getArray(),
                beta.getArray(),
                epsilon);
    }

    @Override
    public void prepare(Shape[] inputShapes) {
        Shape input = inputShapes[0];
        Shape shape =
                axes == null
                        ? input.slice(1)
                        : new Shape(
                                IntStream.of(axes)
                                        .mapToLong(axis -> input.get(Shapes.axis(input, axis)))
                                        .toArray());
        gamma.setShape(shape);
        beta.setShape(shape);
    }

    @Override
    protected void saveMetadata(DataOutputStream os) throws IOException {
        saveInputShapes(os);
        Encoding.writeShape(os, gamma.getShape());
    }

    @Override
    public void loadMetadata(byte loadVersion, DataInputStream is)
            throws IOException, MalformedModelException {
        super.loadMetadata(loadVersion, is);
        Encoding.readShape(is); // That of gamma, which follows from the input shape.
        prepare(inputShapes);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputShapes) {
        return inputShapes;
    }

    /** Builds a {@link LayerNorm}. */
    public static class Builder {
        private float epsilon = 1e-5f;
        private boolean center = true;
        private boolean scale = true;
        private int[] axes;

        protected Builder() {}

        public Builder axis(int... axis) {
            axes = axis.clone();
            return this;
        }

        public Builder optEpsilon(float epsilon) {
            this.epsilon = epsilon;
            return this;
        }

        public Builder optCenter(boolean center) {
            this.center = center;
            return this;
        }

        public Builder optScale(boolean scale) {
            this.scale = scale;
            return this;
        }

        public LayerNorm build() {
            return new LayerNorm(this);
        }
    }
}
