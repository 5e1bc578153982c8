package dev.trainbridge.nn.norm;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.ops.BatchStatistics;
import dev.trainbridge.internal.ops.BatchStatistics.Moves;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;

/**
 * Normalizes each channel over the batch. In training each device uses its own rows' statistics;
 * the running ones are averaged over the devices before anything reads them. A frozen one keeps its
 * running statistics.
 */
public class BatchNorm extends AbstractBlock {
    private final int axis;
    private final float epsilon;
    private final float momentum;

    @SuppressWarnings("this-escape")
    BatchNorm(BaseBuilder<?> builder) {
        super((byte) 2);
        axis = builder.axis;
        epsilon = builder.epsilon;
        momentum = builder.momentum;
        add("gamma", Parameter.Type.GAMMA, builder.scale);
        add("beta", Parameter.Type.BETA, builder.center);
        add("runningMean", Parameter.Type.RUNNING_MEAN, false);
        add("runningVar", Parameter.Type.RUNNING_VAR, false);
    }

    public static BaseBuilder<?> builder() {
        return new Builder();
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        NDList weights = new NDList(parameters.values().stream().map(Parameter::getArray).toList());
        boolean isFrozen = Variable.of(parameters.get("runningMean").getArray()).isFrozen();
        Moves moves = isFrozen ? Moves.NEVER : Moves.IN_FORWARD;
        return new NDList(
                new BatchStatistics(axis, momentum, epsilon, false)
                        .normalize(inputs.singletonOrThrow(), weights, training, moves));
    }

    @Override
    public void prepare(Shape[] inputShapes) {
        Shape channels = new Shape(inputShapes[0].get(Shapes.axis(inputShapes[0], axis)));
        parameters.values().forEach(parameter -> parameter.setShape(channels));
    }

    @Override
    protected void saveMetadata(DataOutputStream os) throws IOException {
        saveInputShapes(os);
        os.writeLong(parameters.get("gamma").getShape().size());
    }

    @Override
    public void loadMetadata(byte loadVersion, DataInputStream is)
            throws IOException, MalformedModelException {
        super.loadMetadata(loadVersion, is);
        is.readLong(); // The channels, which follow from the input shape.
        prepare(inputShapes);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputShapes) {
        return inputShapes;
    }

    private void add(String name, Parameter.Type type, boolean trained) {
        addParameter(
                Parameter.builder().setName(name).setType(type).optRequiresGrad(trained).build());
    }

    /** The settings. By default the axis is 1, epsilon 1e-5, and the share of the past kept 0.9. */
    public abstract static class BaseBuilder<T extends BaseBuilder<T>> {
        private int axis = 1;
        private float epsilon = 1e-5f;
        private float momentum = 0.9f;
        private boolean center = true;
        private boolean scale = true;

        BaseBuilder() {}

        public T optAxis(int axis) {
            this.axis = axis;
            return self();
        }

        public T optEpsilon(float epsilon) {
            this.epsilon = epsilon;
            return self();
        }

        public T optMomentum(float momentum) {
            this.momentum = momentum;
            return self();
        }

        public T optCenter(boolean center) {
            this.center = center;
            return self();
        }

        public T optScale(boolean scale) {
            this.scale = scale;
            return self();
        }

        public BatchNorm build() {
            return new BatchNorm(this);
        }

        public abstract T self();
    }

    /** Builds a {@link BatchNorm}. */
    public static final class Builder extends BaseBuilder<Builder> {
        Builder() {}

        @Override
        public Builder self() {
            return this;
        }
    }
}
