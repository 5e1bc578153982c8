package dev.trainbridge.nn;

import dev.trainbridge.internal.array.ShapeInference;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.util.function.Function;

/** A function of arrays as a block. */
public class LambdaBlock extends AbstractBlock {
    private final Function<NDList, NDList> lambda;
    private final String name;

    public LambdaBlock(Function<NDList, NDList> lambda) {
        this(lambda, "anonymous");
    }

    public LambdaBlock(Function<NDList, NDList> lambda, String name) {
        super((byte) 2);
        this.lambda = lambda;
        this.name = name;
    }

    public static LambdaBlock singleton(Function<NDArray, NDArray> lambda) {
        return singleton(lambda, "anonymous");
    }

    public static LambdaBlock singleton(Function<NDArray, NDArray> lambda, String name) {
        return new LambdaBlock(inputs -> new NDList(lambda.apply(inputs.singletonOrThrow())), name);
    }

    public String getName() {
        return name;
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return lambda.apply(inputs);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputShapes) {
        return ShapeInference.outputShapes(zeros -> lambda.apply(zeros.apply(inputShapes)));
    }
}
