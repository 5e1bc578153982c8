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
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;

/** A PyTorch module or a Gluon block as one of DJL's blocks. */
sealed class PythonModel extends AbstractBlock permits PretrainedModel {
    private final PythonFunction function;
    private final boolean hasStatistics;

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
            for (Parameter parameter : parameters.values()) {
                if (parameter.isInitialized()) {
                    values.next().close();
                } else {
                    parameter.setArray(owner.wrap(values.next()));
                }
            }
        }
        parameters.values().forEach(parameter -> parameter.initialize(manager, dataType));
    }

    @Override
    public void loadParameters(NDManager manager, DataInputStream is)
            throws IOException, MalformedModelException {
        closeAllWith(this, manager);
        super.loadParameters(manager, is);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] shapes) {
        return Across.djls(function.outputShapes(Across.ours(shapes)));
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
        return Across.djls(
                function.call(Across.ours(inputs), weights, training, training && hasStatistics),
                inputs.head().getManager(),
                inputs.head().getDevice());
    }

    boolean staysInPython(RemoteBlock.Weight weight) {
        return false;
    }
}
