package dev.trainbridge.djl;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.training.ParameterStore;
import ai.djl.util.Pair;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Role;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.internal.session.Network;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Collection;
import java.util.Collections;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.BooleanSupplier;
import java.util.stream.Stream;

/**
 * Whatever block one of DJL's models has. Those announce no changes, so it notices them in the
 * store from which they take their parameters. Not thread-safe.
 */
final class DjlNetwork implements Network {
    private final Model model;
    private final Runnable beforeLosingArrays;
    private final BooleanSupplier shardsAreInUse;
    private final ParameterStore store;
    private Map<Parameter, Entry> entries = new LinkedHashMap<>();
    private Block walked;
    private long version = 1;

    /** A parameter, and the array that it had when it was last seen. */
    record Entry(String name, Parameter parameter, HostArray array) {
        String id() {
            return parameter.getId();
        }

        boolean isCurrent() {
            return parameter.isInitialized() && Across.ours(parameter.getArray()) == array;
        }
    }

    /**
     * The action is run when parameters have other arrays, before those are taken on.
     *
     * @param shardsAreInUse null unless the weights are to be sharded
     */
    DjlNetwork(Model model, Runnable beforeLosingArrays, BooleanSupplier shardsAreInUse) {
        this.shardsAreInUse = shardsAreInUse;
        this.model = model;
        this.beforeLosingArrays = beforeLosingArrays;
        store =
                new ParameterStore(model.getNDManager(), false) {
                    @Override
                    public NDArray getValue(Parameter parameter, Device device, boolean training) {
                        return parameter == null ? null : valueOf(parameter);
                    }
                };
    }

    static boolean isStatistic(Parameter parameter) {
        return parameter.getType() == Parameter.Type.RUNNING_MEAN
                || parameter.getType() == Parameter.Type.RUNNING_VAR;
    }

    static RecurrentOrder orderOf(Model model) {
        DjlManager manager = (DjlManager) model.getNDManager();
        return RecurrentOrder.of(manager.ours().getEngine().getEngineName());
    }

    /** Returns a parameter's array, which is a weight or a statistic from now on. */
    static HostArray adopt(Parameter parameter) {
        HostArray array = Across.ours(parameter.getArray());
        if (array.role() == Role.PLAIN) {
            Variable.of(array).setRole(isStatistic(parameter) ? Role.STATISTIC : Role.WEIGHT);
        }
        return array;
    }

    ParameterStore store() {
        return store;
    }

    Collection<Entry> entries() {
        return entries.values();
    }

    /** Catches up with a new block, and with parameters that were loaded, cleared or thawed. */
    void follow() {
        if (walked != model.getBlock() || entries.isEmpty() || !areAllCurrent()) {
            walk();
        }
        for (Entry entry : entries.values()) {
            // freezeParameters(false) asks for gradients of these too.
            if (entry.array.hasGradient() && isStatistic(entry.parameter)) {
                entry.array.setRequiresGradient(false);
            }
        }
    }

    /** Lists the block's parameters, and then the others that were taken from the store. */
    void walk() {
        if (!areAllCurrent()) {
            beforeLosingArrays.run();
        }
        Map<Parameter, Entry> earlier = entries;
        entries = new LinkedHashMap<>();
        walked = model.getBlock();
        Set<Parameter> own = Collections.newSetFromMap(new IdentityHashMap<>());
        for (Pair<String, Parameter> pair : walked.getParameters()) {
            if (own.add(pair.getValue())) {
                add(pair.getKey(), pair.getValue(), earlier.get(pair.getValue()));
            }
        }
        for (Entry entry : earlier.values()) {
            if (!own.contains(entry.parameter) && entry.name.startsWith("+")) {
                add(entry.name, entry.parameter, entry);
            }
        }
        version++;
    }

    /** DJL's blocks draw their weights as they go, and each is followed once it has values. */
    @Override
    public boolean isInitialized() {
        return true;
    }

    @Override
    public List<Weight> weights() {
        return distinct()
                .map(entry -> new Weight(entry.name, entry.array, isStatistic(entry.parameter)))
                .toList();
    }

    @Override
    public Map<String, ?> sharding() {
        if (shardsAreInUse == null) {
            return null;
        }
        List<Parameter> given = distinct().map(Entry::parameter).toList();
        return Sharding.blockOf(model.getBlock(), given).sharding(given, shardsAreInUse);
    }

    @Override
    public long version() {
        return version;
    }

    @Override
    public Shape[] inputShapes() {
        Block block = model.getBlock();
        return block.isInitialized() ? Across.ours(block.getInputShapes()) : new Shape[0];
    }

    @Override
    public RecurrentOrder recurrentOrder() {
        return orderOf(model);
    }

    /** Two parameters may be tied by one array. */
    private Stream<Entry> distinct() {
        Set<HostArray> seen = new HashSet<>();
        return entries.values().stream().filter(entry -> seen.add(entry.array));
    }

    private boolean areAllCurrent() {
        return entries.values().stream().allMatch(Entry::isCurrent);
    }

    private NDArray valueOf(Parameter parameter) {
        NDArray array = parameter.getArray();
        Entry known = entries.get(parameter);
        if (known == null || !known.isCurrent()) {
            walk();
            if (!entries.containsKey(parameter)) { // DJL trains whatever its store is asked for.
                add("+" + entries.size() + "_" + parameter.getName(), parameter, null);
            }
        }
        return array;
    }

    private void add(String name, Parameter parameter, Entry earlier) {
        // A pretrained model's frozen weight is empty, since its values stay in Python.
        if (!parameter.isInitialized()
                || parameter.getArray().isEmpty() && !parameter.requiresGradient()) {
            return;
        }
        HostArray array = adopt(parameter);
        if (earlier == null || earlier.array != array) {
            boolean learns = parameter.requiresGradient() && !isStatistic(parameter);
            array.setRequiresGradient(learns && array.getDataType().isFloating());
        }
        entries.put(parameter, new Entry(name, parameter, array));
    }
}
