package dev.trainbridge.nn.core;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.initializer.ConstantInitializer;
import dev.trainbridge.util.PairList;

/** A leaky ReLU whose one slope is trained. It starts at 0.25 unless an initializer matches it. */
public class Prelu extends AbstractBlock {
    private final Parameter alpha;

    @SuppressWarnings("this-escape")
    public Prelu() {
        super((byte) 2);
        alpha =
                addParameter(
                        Parameter.builder()
                                .setName("alpha")
                                .setType(Parameter.Type.WEIGHT)
                                .optShape(new Shape())
                                .optInitializer(new ConstantInitializer(0.25f))
                                .build());
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        NDArray x = inputs.singletonOrThrow();
        return new NDList(NDArrays.where(x.gt(0), x, x.mul(alpha.getArray())));
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputs) {
        return inputs;
    }
}
