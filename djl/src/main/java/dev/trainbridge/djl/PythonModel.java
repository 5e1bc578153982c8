package dev.trainbridge.djl;

import ai.djl.MalformedModelException;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.AbstractBlock;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.training.ParameterStore;
import ai.djl.util.PairList;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.internal.session.PythonFunction;
import java.io.DataInputStream;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;

/** A PyTorch module or a Gluon block as one of DJL's blocks. */
sealed class PythonModel extends AbstractBlock permits PretrainedModel {
    private final boolean hasStatistics;
    private volatile PythonFunction function;
    private volatile FirstCall firstCall;

    /** A loaded model's shapes are known only from a call, as on DJL's PyTorch engine. */
    record FirstCall(PairList<String, Shape> inputs, PairList<String, Shape> outputs) {}

    PythonModel(RemoteBlock.Kind kind, String source, Map<String, ?> arguments) {
        this(new PythonFunction(kind, source, arguments));
    }

    PythonModel(PythonFunction function) {
        this.function = function;
        hasStatistics = function.weights().stream().anyMatch(RemoteBlock.Weight::isStatistic);
        for (RemoteBlock.Weight weight : function.weights()) {
            if (weight.isHidden()) {
                continue;
            }
            addParameter(
                    Parameter.builder()
                            .setName(weight.name())
                            .setType(Parameter.Type.valueOf(weight.type()))
                            .optRequiresGrad(weight.isTrainable())
                            .build());
        }
    }

    /** Has Python drop the models in a network when a manager closes, unless others have them. */
    static void closeAllWith(Block network, NDManager manager) {
        if (network instanceof PythonModel python) {
            python.function.closeWith(((DjlManager) manager).ours());
        }
        network.getChildren().values().forEach(child -> closeAllWith(child, manager));
    }

    @Override
    public void initialize(NDManager manager, DataType dataType, Shape... shapes) {
        beforeInitialize(shapes);
        closeAllWith(this, manager);
        if (!isInitialized()) {
            DjlManager owner = (DjlManager) manager;
            Iterator<HostArray> values =
                    function.firstValues(owner.ours(), Across.ours(shapes)).iterator();
            for (RemoteBlock.Weight weight : function.weights()) {
                Parameter parameter = parameters.get(weight.name());
                if (parameter.isInitialized()) {
                    values.next().close();
                } else {
                    parameter.setArray(owner.wrap(values.next()));
                }
            }
        }
        adoptCounts();
        parameters.values().forEach(parameter -> parameter.initialize(manager, dataType));
    }

    @Override
    public void loadParameters(NDManager manager, DataInputStream is)
            throws IOException, MalformedModelException {
        closeAllWith(this, manager);
        Path script = Scripts.keepSaved(is, manager);
        if (script == null) {
            super.loadParameters(manager, is);
            adoptCounts();
            return;
        }
        String file = script.toString();
        PythonFunction saved =
                Faults.asDjls(() -> new PythonFunction(RemoteBlock.Kind.SCRIPT, file, Map.of()));
        become(saved, manager, "That file has another script than the model's block. Load that.");
    }

    /**
     * Takes on another load of its model. That is done in place, so that whatever holds the block
     * follows, and frozen parameters stay so.
     */
    final void become(PythonFunction loaded, NDManager manager, String ifItDiffers)
            throws MalformedModelException {
        Set<String> names =
                loaded.weights().stream()
                        .filter(weight -> !weight.isHidden())
                        .map(RemoteBlock.Weight::name)
                        .collect(Collectors.toSet());
        if (!names.equals(parameters.keySet())) {
            loaded.drop();
            throw new MalformedModelException(ifItDiffers);
        }
        Faults.run(
                () -> {
                    parameters.values().forEach(PythonModel::empty);
                    function.drop();
                    function = loaded;
                    initialize(
                            manager,
                            DataType.FLOAT32,
                            inputShapes == null ? new Shape[0] : inputShapes);
                });
    }

    /** Makes it ready for an array of any shape. */
    static void empty(Parameter parameter) {
        parameter.close();
        parameter.setShape(null);
    }

    PythonFunction function() {
        return function;
    }

    /** Returns null before any. */
    final FirstCall firstCall() {
        return firstCall;
    }

    @Override
    public Shape[] getOutputShapes(Shape[] shapes) {
        // A model that has been loaded is initialized with none, and toString passes those.
        return shapes.length == 0
                ? shapes
                : Across.djls(function.outputShapes(Across.ours(shapes)));
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore store,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        List<HostArray> weights = new ArrayList<>();
        for (RemoteBlock.Weight each : function.weights()) {
            if (staysInPython(each)) {
                weights.add(null);
                continue;
            }
            Parameter parameter = parameters.get(each.name());
            NDArray weight = store.getValue(parameter, inputs.head().getDevice(), training);
            if (DjlNetwork.isStatistic(parameter)) { // The store may be the user's own.
                Variable.of(Across.ours(weight)).becomeStatistic();
            }
            weights.add(Across.ours(weight));
        }
        boolean moves = training && hasStatistics;
        NDList outputs =
                Across.djls(
                        function.call(Across.ours(inputs), weights, training, moves),
                        inputs.head().getManager(),
                        inputs.head().getDevice());
        if (firstCall == null) {
            firstCall = new FirstCall(describe(inputs), describe(outputs));
        }
        return outputs;
    }

    boolean staysInPython(RemoteBlock.Weight weight) {
        return false;
    }

    /** Buffers of integers are parameters here, and must bear {@code freezeParameters(false)}. */
    private void adoptCounts() {
        parameters.values().stream()
                .filter(parameter -> parameter.isInitialized() && DjlNetwork.isStatistic(parameter))
                .filter(parameter -> !parameter.getArray().getDataType().isFloating())
                .forEach(DjlNetwork::adopt);
    }

    private static PairList<String, Shape> describe(NDList arrays) {
        PairList<String, Shape> described = new PairList<>();
        arrays.forEach(array -> described.add(array.getName(), array.getShape()));
        return described;
    }
}
