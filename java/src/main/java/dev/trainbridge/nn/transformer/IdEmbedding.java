package dev.trainbridge.nn.transformer;

import dev.trainbridge.Device;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;

/** A trained vector for each id. An id outside the dictionary is an error. */
public final class IdEmbedding extends AbstractBlock {
    private final Parameter table;

    private IdEmbedding(Shape shape) {
        table =
                addParameter(
                        Parameter.builder()
                                .setName("embedding")
                                .setType(Parameter.Type.WEIGHT)
                                .optShape(shape)
                                .build());
    }

    /** Returns each id's log-probability, with the table as the output layer's weight. */
    public NDArray probabilities(ParameterStore parameterStore, NDArray input, boolean training) {
        return Linear.linear(input, table.getArray()).head().logSoftmax(-1);
    }

    public NDArray getValue(ParameterStore ps, Device device, boolean training) {
        return table.getArray();
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore ps, NDList inputs, boolean training, PairList<String, Object> params) {
        NDArray vectors = Shapes.take(table.getArray(), inputs.singletonOrThrow(), 0);
        HostArray.of(vectors).moveTo(inputs.getManager());
        return new NDList(vectors);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputShapes) {
        return new Shape[] {inputShapes[0].add(table.getShape().tail())};
    }

    /** Builds an {@link IdEmbedding}. */
    public static final class Builder {
        private int dictionarySize;
        private int embeddingSize;

        public Builder() {}

        public Builder setDictionarySize(int dictionarySize) {
            this.dictionarySize = dictionarySize;
            return this;
        }

        public Builder setEmbeddingSize(int embeddingSize) {
            this.embeddingSize = embeddingSize;
            return this;
        }

        public IdEmbedding build() {
            return new IdEmbedding(
                    new Shape(
                            Settings.positive("setDictionarySize", dictionarySize),
                            Settings.positive("setEmbeddingSize", embeddingSize)));
        }
    }
}
