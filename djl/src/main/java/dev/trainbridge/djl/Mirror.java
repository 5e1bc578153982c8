package dev.trainbridge.djl;

import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.util.Pair;
import dev.trainbridge.internal.Structure;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.ParameterList;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.util.Collection;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.function.Supplier;

/**
 * A DJL block as one of ours, with the same arrays for weights. DJL's blocks announce no changes,
 * so it notices them in the store from which they take their parameters. Not thread-safe.
 */
final class Mirror extends AbstractBlock {
    private final Supplier<Block> source;
    private final ai.djl.training.ParameterStore store;
    private Map<Parameter, Weight> weights = new LinkedHashMap<>();
    private Block walked;
    private ai.djl.ndarray.NDManager exporting;
    private Runnable beforeLosingArrays = () -> {};

    /** A parameter under both its types. */
    record Weight(String name, Parameter djls, dev.trainbridge.nn.Parameter ours) {
        HostArray array() {
            return HostArray.of(ours.getArray());
        }

        boolean isCurrent() {
            return djls.isInitialized() && Across.ours(djls.getArray()) == ours.getArray();
        }
    }

    /** Weights that a forward pass draws will belong to the manager. */
    Mirror(Supplier<Block> source, ai.djl.ndarray.NDManager manager) {
        this.source = source;
        store =
                new ai.djl.training.ParameterStore(manager, false) {
                    @Override
                    public ai.djl.ndarray.NDArray getValue(
                            Parameter parameter, ai.djl.Device device, boolean training) {
                        return parameter == null ? null : valueOf(parameter);
                    }
                };
    }

    static boolean isStatistic(Parameter parameter) {
        return parameter.getType() == Parameter.Type.RUNNING_MEAN
                || parameter.getType() == Parameter.Type.RUNNING_VAR;
    }

    ai.djl.training.ParameterStore store() {
        return store;
    }

    /** Sets what is done when parameters have other arrays, before those are taken on. */
    void beforeLosingArrays(Runnable action) {
        beforeLosingArrays = action;
    }

    Collection<Weight> weights() {
        return weights.values();
    }

    /** Catches up with a new block, and with parameters that were loaded, cleared or thawed. */
    void follow() {
        if (walked != source.get()
                || weights.isEmpty()
                || !weights.values().stream().allMatch(Weight::isCurrent)) {
            walk();
        }
        for (Weight weight : weights.values()) {
            // freezeParameters(false) asks for gradients of these too.
            if (isStatistic(weight.djls) && weight.array().hasGradient()) {
                weight.array().setRequiresGradient(false);
            }
        }
    }

    /** Lists the block's parameters, and then the others that were taken from the store. */
    void walk() {
        if (!weights.values().stream().allMatch(Weight::isCurrent)) {
            beforeLosingArrays.run();
        }
        Map<Parameter, Weight> earlier = weights;
        weights = new LinkedHashMap<>();
        walked = source.get();
        Set<Parameter> own = Collections.newSetFromMap(new IdentityHashMap<>());
        for (Pair<String, Parameter> pair : walked.getParameters()) {
            if (own.add(pair.getValue())) {
                add(pair.getKey(), pair.getValue(), earlier.get(pair.getValue()));
            }
        }
        for (Weight weight : earlier.values()) {
            if (!own.contains(weight.djls) && weight.name.startsWith("+")) {
                add(weight.name, weight.djls, weight);
            }
        }
        Structure.changed();
    }

    /** Lets an export run the block, with arrays that are freed when it is done. */
    void export(Runnable export) {
        try (ai.djl.ndarray.NDManager scratch = store.getManager().newSubManager()) {
            exporting = scratch;
            export.run();
        }
    }

    @Override
    public ParameterList getParameters() {
        ParameterList all = new ParameterList();
        Set<HostArray> seen = Collections.newSetFromMap(new IdentityHashMap<>());
        for (Weight weight : weights.values()) {
            if (seen.add(weight.array())) { // Two parameters may be tied by one array.
                all.add(weight.name, weight.ours);
            }
        }
        return all;
    }

    @Override
    public boolean isInitialized() {
        return true; // DJL's block draws its own weights, and then they are followed.
    }

    @Override
    public void initialize(NDManager manager, DataType dataType, Shape... shapes) {}

    @Override
    public Shape[] getInputShapes() {
        Block block = source.get();
        return block.isInitialized() ? Across.ours(block.getInputShapes()) : new Shape[0];
    }

    @Override
    public Shape[] getOutputShapes(Shape[] shapes) {
        return Across.ours(source.get().getOutputShapes(Across.djls(shapes)));
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore unused,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return Across.ours(
                source.get()
                        .forward(
                                store,
                                Across.djls(inputs, exporting, exporting.getDevice()),
                                training));
    }

    private ai.djl.ndarray.NDArray valueOf(Parameter parameter) {
        ai.djl.ndarray.NDArray array = parameter.getArray();
        Weight known = weights.get(parameter);
        if (known == null || !known.isCurrent()) {
            walk();
            if (!weights.containsKey(parameter)) { // DJL trains whatever its store is asked for.
                add("+" + weights.size() + "_" + parameter.getName(), parameter, null);
            }
        }
        return array;
    }

    private void add(String name, Parameter parameter, Weight earlier) {
        if (earlier != null && earlier.isCurrent()) {
            weights.put(parameter, new Weight(name, parameter, earlier.ours));
        } else if (parameter.isInitialized()) {
            Parameter.Type type =
                    Objects.requireNonNullElse(parameter.getType(), Parameter.Type.OTHER);
            dev.trainbridge.nn.Parameter ours =
                    dev.trainbridge.nn.Parameter.builder()
                            .setName(parameter.getName())
                            .setType(dev.trainbridge.nn.Parameter.Type.valueOf(type.name()))
                            .optArray(Across.ours(parameter.getArray()))
                            .optRequiresGrad(parameter.requiresGradient())
                            .build();
            weights.put(parameter, new Weight(name, parameter, ours));
        }
    }
}
