package dev.trainbridge.internal.training;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.internal.session.PythonFunction;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.io.DataInputStream;
import java.io.IOException;
import java.util.Iterator;
import java.util.Map;

/**
 * A PyTorch module or a Gluon block in a Java network. Its weights are parameters like any others.
 */
public final class PythonBlock extends AbstractBlock {
    private final PythonFunction function;

    public PythonBlock(String factory, Map<String, ?> arguments) {
        function = new PythonFunction(RemoteBlock.Kind.FACTORY, factory, arguments);
        for (RemoteBlock.Weight weight : function.weights()) {
            addParameter(
                    Parameter.builder()
                            .setName(weight.name())
                            .setType(Parameter.Type.valueOf(weight.type()))
                            .optRequiresGrad(weight.isTrainable())
                            .build());
        }
    }

    /** Has Python drop the models in a network when a manager closes, unless others have them. */
    public static void closeAllWith(Block network, NDManager manager) {
        if (network instanceof PythonBlock python) {
            python.function.closeWith(manager);
        }
        network.getChildren().values().forEach(child -> closeAllWith(child, manager));
    }

    @Override
    public void initialize(NDManager manager, DataType dataType, Shape... shapes) {
        beforeInitialize(shapes);
        function.closeWith(manager);
        if (isInitialized()) {
            return;
        }
        Iterator<HostArray> values = function.firstValues(manager, shapes).iterator();
        for (Parameter parameter : parameters.values()) {
            if (parameter.isInitialized()) {
                values.next().close();
            } else {
                parameter.setArray(values.next());
            }
        }
    }

    @Override
    public void loadParameters(NDManager manager, DataInputStream is)
            throws IOException, MalformedModelException {
        function.closeWith(manager);
        super.loadParameters(manager, is);
    }

    @Override
    public Shape[] getOutputShapes(Shape[] shapes) {
        return function.outputShapes(shapes);
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        NDList weights = new NDList(parameters.values().stream().map(Parameter::getArray).toList());
        return function.call(inputs, weights, training, training && !statisticsAreFrozen());
    }

    @Override
    public String toString() {
        return function.toString();
    }

    private boolean statisticsAreFrozen() {
        return function.weights().stream()
                .filter(RemoteBlock.Weight::isStatistic)
                .map(weight -> Variable.of(parameters.get(weight.name()).getArray()))
                .allMatch(Variable::isFrozen);
    }
}
