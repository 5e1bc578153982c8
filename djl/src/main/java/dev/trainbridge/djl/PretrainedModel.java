package dev.trainbridge.djl;

import ai.djl.MalformedModelException;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.training.ParameterStore;
import ai.djl.util.PairList;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.internal.session.PretrainedFunction;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/**
 * A Hugging Face model as one of DJL's blocks. Frozen weights stay in Python. Those under an
 * adapter are no parameters, and any other has an empty array until it is thawed.
 */
final class PretrainedModel extends PythonModel {
    static final String OTHER_BASE =
            " was saved from a pretrained model with other frozen weights, which it does not hold."
                    + " Load the model and the revision that it was trained on, and freeze the same"
                    + " parameters.";
    private static final String NO_EDITS =
            " is frozen, so its values are in Python and an edit would be lost. Pass over it, load"
                    + " the model with the option \"trainParam\", or thaw it and call the block's"
                    + " initialize.";

    PretrainedModel(PretrainedFunction function) {
        super(function);
    }

    /** Returns a model's block, or throws unless it is one of these. */
    static PretrainedModel of(Model model) {
        if (model.getBlock() instanceof PretrainedModel pretrained) {
            return pretrained;
        }
        throw new IllegalArgumentException(
                "The model's block is not one from Trainbridge.fromPretrained. If that is a part of"
                        + " it, give the part to a Model of its own.");
    }

    /** Returns those in a network. */
    static Stream<PretrainedModel> allIn(Block network) {
        return network instanceof PretrainedModel pretrained
                ? Stream.of(pretrained)
                : network.getChildren().values().stream().flatMap(PretrainedModel::allIn);
    }

    /**
     * Returns a checksum of the weights that a network leaves in Python, or 0 if there are none.
     */
    static long frozenMark(Block network) {
        return allIn(network)
                .flatMap(model -> model.weights().stream().filter(model::staysInPython))
                .mapToLong(RemoteBlock.Weight::mark)
                .reduce(0, (mixed, mark) -> 31 * mixed + mark);
    }

    /** Tells whether transformers or peft has saved a model in a folder. */
    static boolean isSavedIn(Path folder) {
        Stream<String> weights =
                Stream.of("model.safetensors", "pytorch_model.bin")
                        .flatMap(name -> Stream.of(name, name + ".index.json"));
        return Files.exists(folder.resolve("adapter_config.json"))
                || Files.exists(folder.resolve("config.json"))
                        && weights.map(folder::resolve).anyMatch(Files::exists);
    }

    @Override
    public void initialize(NDManager manager, DataType dataType, Shape... shapes) {
        beforeInitialize(shapes);
        closeAllWith(this, manager);
        for (Parameter parameter : parameters.values()) {
            if (!parameter.isInitialized()) {
                parameter.setArray(manager.create(new Shape(0)));
            }
        }
        refuseEditsOfEmptyArrays();
        bringThawed();
    }

    @Override
    public void saveParameters(DataOutputStream os) throws IOException {
        os.writeLong(frozenMark(this));
        super.saveParameters(os);
    }

    @Override
    public void loadParameters(NDManager manager, DataInputStream is)
            throws IOException, MalformedModelException {
        Map<Parameter, NDArray> earlier = new HashMap<>();
        parameters.values().forEach(p -> earlier.put(p, p.isInitialized() ? p.getArray() : null));
        long saved = is.readLong();
        super.loadParameters(manager, is); // Only its empty arrays tell which weights it lacks.
        if (saved != frozenMark(this)) {
            earlier.forEach(
                    (parameter, array) -> {
                        empty(parameter);
                        if (array != null) {
                            parameter.setArray(array);
                        }
                    });
            throw new MalformedModelException("That file" + OTHER_BASE);
        }
        refuseEditsOfEmptyArrays();
    }

    /** Gives values to the parameters that need them in Java. Their arrays are empty so far. */
    synchronized void bringThawed() {
        List<Integer> due =
                IntStream.range(0, weights().size()).filter(this::mustCross).boxed().toList();
        if (due.isEmpty()) {
            return;
        }
        NDArray any = parameters.get(weights().get(due.get(0)).name()).getArray();
        DjlManager owner = (DjlManager) any.getManager();
        Iterator<HostArray> values = function().firstValues(owner.ours(), due).iterator();
        for (int index : due) {
            Parameter parameter = parameters.get(weights().get(index).name());
            empty(parameter);
            parameter.setArray(owner.wrap(values.next()));
            parameter.initialize(owner, DataType.FLOAT32);
        }
    }

    @Override
    PretrainedFunction function() {
        return (PretrainedFunction) super.function();
    }

    String task() {
        return function().task();
    }

    /** Says where these of its parameters lie, for a trainer that shards it. */
    Map<String, ?> sharding(List<Parameter> given, BooleanSupplier isInUse) {
        Map<String, Integer> places = new HashMap<>();
        weights().forEach(weight -> places.put(weight.name(), places.size()));
        List<Integer> found = given.stream().map(each -> places.get(each.getName())).toList();
        return function().sharding(found, isInUse);
    }

    /** Tells whether these inputs lack the target text, which its decoder is fed. */
    boolean needsLabels(NDList inputs) {
        return function().task().equals("text2text-generation")
                && inputs.get("labels") == null
                && inputs.get("decoder_input_ids") == null;
    }

    /** Runs it with a batch's labels for its target text. */
    NDList forwardWith(ParameterStore store, NDList data, NDArray labels, boolean training) {
        String name = labels.getName();
        labels.setName("labels");
        try {
            return forward(store, new NDList(data).addAll(new NDList(labels)), training);
        } finally {
            labels.setName(name);
        }
    }

    void save(Path folder) {
        function().save(folder, present());
    }

    String generate(NDManager manager, String prompt, Map<String, ?> options) {
        DjlManager owner = (DjlManager) manager;
        closeAllWith(this, owner);
        int gpu = owner.placeOf(owner.getDevice()).gpu();
        return function().generate(owner.ours(), gpu, present(), prompt, options);
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore store, NDList data, NDList labels, PairList<String, Object> params) {
        return needsLabels(data) && labels != null && !labels.isEmpty()
                ? forwardWith(store, data, labels.head(), true)
                : forwardInternal(store, data, true, params);
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore store,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        if (training) {
            bringThawed();
        }
        return super.forwardInternal(store, inputs, training, params);
    }

    @Override
    boolean staysInPython(RemoteBlock.Weight weight) {
        Parameter parameter = parameters.get(weight.name());
        return parameter == null || !parameter.isInitialized() || parameter.getArray().isEmpty();
    }

    private List<RemoteBlock.Weight> weights() {
        return function().weights();
    }

    private void refuseEditsOfEmptyArrays() {
        for (Parameter parameter : parameters.values()) {
            if (parameter.isInitialized() && parameter.getArray().isEmpty()) {
                Variable.of(Across.ours(parameter.getArray()))
                        .refuseEdits(parameter.getName() + NO_EDITS);
            }
        }
    }

    private boolean mustCross(int index) {
        RemoteBlock.Weight weight = weights().get(index);
        Parameter parameter = parameters.get(weight.name());
        return parameter != null
                && parameter.isInitialized()
                && staysInPython(weight)
                && (parameter.requiresGradient() || weight.mark() == 0);
    }

    /** Returns each weight's array, or null for one that stays in Python. */
    private List<HostArray> present() {
        List<HostArray> arrays = new ArrayList<>();
        for (RemoteBlock.Weight weight : weights()) {
            Parameter parameter = parameters.get(weight.name());
            arrays.add(staysInPython(weight) ? null : DjlNetwork.adopt(parameter));
        }
        return arrays;
    }
}
