package dev.trainbridge.nn.recurrent;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.ops.Recurrence;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.io.DataInputStream;
import java.io.IOException;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;

/**
 * Recurrent layers over input of shape (rows, time, features).
 *
 * <p>First states may follow the input, and last states the output. A state's shape is (layers x
 * directions, rows, state size). The gates are in PyTorch's order, with two biases.
 */
public abstract class RecurrentBlock extends AbstractBlock {
    private final Recurrence recurrence;
    private final int gates;
    private final long stateSize;
    private final List<String> directions;
    private final boolean returnState;

    @SuppressWarnings("this-escape")
    RecurrentBlock(BaseBuilder<?> builder, String cell, int gates) {
        super((byte) 2);
        this.gates = gates;
        stateSize = Settings.positive("setStateSize", builder.stateSize);
        int layers = (int) Settings.positive("setNumLayers", builder.layers);
        directions = builder.bidirectional ? List.of("l", "r") : List.of("l");
        List<Parameter.Type> kinds =
                builder.hasBiases
                        ? List.of(Parameter.Type.WEIGHT, Parameter.Type.BIAS)
                        : List.of(Parameter.Type.WEIGHT);
        recurrence =
                new Recurrence(
                        cell, layers, builder.bidirectional, builder.batchFirst, builder.dropRate);
        returnState = builder.returnState;
        for (int layer = 0; layer < layers; layer++) {
            for (Parameter.Type kind : kinds) {
                for (String direction : directions) {
                    names(direction, layer, kind)
                            .forEach(
                                    name ->
                                            addParameter(
                                                    Parameter.builder()
                                                            .setName(name)
                                                            .setType(kind)
                                                            .build()));
                }
            }
        }
    }

    @Override
    public void prepare(Shape[] inputs) {
        getOutputShapes(inputs); // Checks the rank.
        parameters.forEach(
                (name, parameter) -> {
                    long below =
                            name.contains("_0_") ? inputs[0].tail() : stateSize * directions.size();
                    Shape rows = new Shape(gates * stateSize);
                    parameter.setShape(
                            parameter.getType() == Parameter.Type.BIAS
                                    ? rows
                                    : rows.add(name.contains("i2h") ? below : stateSize));
                });
    }

    @Override
    public void loadMetadata(byte loadVersion, DataInputStream is)
            throws IOException, MalformedModelException {
        super.loadMetadata(loadVersion, is);
        prepare(inputShapes);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputs) {
        Shape[] outputs = new Shape[returnState ? 1 + recurrence.states() : 1];
        Arrays.fill(outputs, recurrence.stateShape(inputs[0], stateSize));
        outputs[0] = Shape.update(inputs[0], 2, stateSize * directions.size());
        return outputs;
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        NDList weights = new NDList(parameters.values().stream().map(Parameter::getArray).toList());
        return recurrence.run(inputs, weights, training, returnState);
    }

    private static Stream<String> names(String direction, int layer, Parameter.Type kind) {
        return Stream.of("i2h", "h2h")
                .map(source -> direction + "_" + layer + "_" + source + "_" + kind);
    }

    /** The settings of recurrent layers. Dropout, if any, comes between the layers. */
    public abstract static class BaseBuilder<T extends BaseBuilder<T>> {
        private int stateSize;
        private int layers;
        private float dropRate;
        private boolean bidirectional;
        private boolean batchFirst = true;
        private boolean hasBiases = true;
        private boolean returnState;

        BaseBuilder() {}

        public T setStateSize(int stateSize) {
            this.stateSize = stateSize;
            return self();
        }

        public T setNumLayers(int layers) {
            this.layers = layers;
            return self();
        }

        public T optDropRate(float dropRate) {
            this.dropRate = dropRate;
            return self();
        }

        public T optBidirectional(boolean bidirectional) {
            this.bidirectional = bidirectional;
            return self();
        }

        public T optBatchFirst(boolean batchFirst) {
            this.batchFirst = batchFirst;
            return self();
        }

        public T optHasBiases(boolean hasBiases) {
            this.hasBiases = hasBiases;
            return self();
        }

        public T optReturnState(boolean returnState) {
            this.returnState = returnState;
            return self();
        }

        protected abstract T self();
    }
}
