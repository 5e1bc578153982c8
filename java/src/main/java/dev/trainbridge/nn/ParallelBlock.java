package dev.trainbridge.nn;

import dev.trainbridge.internal.array.ShapeInference;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.function.Function;
import java.util.stream.Collectors;

/** Blocks that all take the same input, and a function that joins what they return. */
public class ParallelBlock extends AbstractBlock {
    private final Function<List<NDList>, NDList> function;

    public ParallelBlock(Function<List<NDList>, NDList> function) {
        this(function, List.of());
    }

    @SuppressWarnings("this-escape")
    public ParallelBlock(Function<List<NDList>, NDList> function, List<Block> blocks) {
        super((byte) 2);
        this.function = function;
        addAll(blocks);
    }

    /** Adds a branch, unless it is null. */
    public final ParallelBlock add(Block block) {
        if (block != null) {
            addChildBlock(block.getClass().getSimpleName(), block);
        }
        return this;
    }

    public final ParallelBlock add(Function<NDList, NDList> f) {
        return add(new LambdaBlock(f));
    }

    public ParallelBlock add(Function<NDList, NDList> f, String name) {
        return add(new LambdaBlock(f, name));
    }

    public ParallelBlock addSingleton(Function<NDArray, NDArray> f) {
        return add(LambdaBlock.singleton(f));
    }

    public final ParallelBlock addAll(Block... blocks) {
        return addAll(Arrays.asList(blocks));
    }

    public final ParallelBlock addAll(Collection<Block> blocks) {
        blocks.forEach(this::add);
        return this;
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return function.apply(
                children.values().stream()
                        .map(child -> child.forward(parameterStore, inputs, training, params))
                        .collect(Collectors.toList()));
    }

    @Override
    public void initializeChildBlocks(NDManager manager, DataType dataType, Shape... inputShapes) {
        children.values().forEach(child -> child.initialize(manager, dataType, inputShapes));
    }

    @Override
    public Shape[] getOutputShapes(Shape[] inputShapes) {
        List<Shape[]> branches =
                children.values().stream()
                        .map(child -> child.getOutputShapes(inputShapes))
                        .toList();
        return ShapeInference.outputShapes(
                zeros -> function.apply(branches.stream().map(zeros).collect(Collectors.toList())));
    }
}
