package dev.trainbridge.internal.python;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Access;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.util.PairList;
import java.lang.ref.Cleaner;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.ConcurrentHashMap;

/**
 * A PyTorch module or a Gluon block in a Java network. Its weights are parameters like any others.
 */
public final class PythonBlock extends AbstractBlock {
    private static final Cleaner CLEANER = Cleaner.create();
    private static final int MOST_LAYOUTS = 1024;
    private static final int MOST_GUESSED_INPUTS = 6;

    private final String factory;
    private final RemoteBlock remote;
    private final Map<List<?>, List<RemoteBlock.Layout>> outputsByInputs =
            new ConcurrentHashMap<>();

    /** Calls the factory now, so that the parameters have names before they have values. */
    public PythonBlock(String factory, Map<String, ?> arguments) {
        this.factory = factory;
        remote = RemoteBlock.make(factory, arguments);
        for (RemoteBlock.Weight weight : remote.weights()) {
            String name = weight.name();
            String role = weight.role();
            addParameter(
                    Parameter.builder()
                            .setName(name)
                            .setType(typeOf(name, role))
                            .optRequiresGrad(role.equals("trainable"))
                            .build());
        }
        // A block has no close, and may be shared between models.
        CLEANER.register(this, remote::forget);
    }

    @Override
    public void initialize(NDManager manager, DataType dataType, Shape... shapes) {
        beforeInitialize(shapes);
        if (isInitialized()) {
            return;
        }
        List<Payload> values = remote.firstValues();
        if (values.isEmpty()) {
            getOutputShapes(shapes); // Settles the deferred shapes.
            values = remote.firstValues();
        }
        if (values.isEmpty()) {
            throw new DataException(
                    "The model of "
                            + factory
                            + " defers the shape of a weight that its input never reaches. Give"
                            + " that layer its input size.");
        }
        Iterator<Payload> next = values.iterator();
        for (Parameter parameter : parameters.values()) {
            HostArray array = HostArray.adopt(manager, next.next());
            if (parameter.isInitialized()) {
                array.close();
            } else {
                parameter.setArray(array);
            }
        }
    }

    /** Shapes come without types, so reals are tried first, and then indices in each place. */
    @Override
    public Shape[] getOutputShapes(Shape[] shapes) {
        DataException first = null;
        for (int indices = 0;
                indices < 1 << Math.min(shapes.length, MOST_GUESSED_INPUTS);
                indices++) {
            List<RemoteBlock.Layout> inputs = new ArrayList<>();
            for (int i = 0; i < shapes.length; i++) {
                inputs.add(
                        new RemoteBlock.Layout(
                                "",
                                (indices >> i & 1) == 0 ? DataType.FLOAT32 : DataType.INT64,
                                shapes[i]));
            }
            try {
                return remote.outputs(null, inputs, false).stream()
                        .map(RemoteBlock.Layout::shape)
                        .toArray(Shape[]::new);
            } catch (DataException e) {
                first = first == null ? e : first;
            }
        }
        throw first;
    }

    @Override
    protected NDList forwardInternal(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params) {
        return call(
                inputs,
                new NDList(parameters.values().stream().map(Parameter::getArray).toList()),
                training);
    }

    /** Runs the model with these arrays in the places of its parameters'. */
    public NDList call(NDList inputs, NDList weights, boolean training) {
        NDList operands = new NDList(inputs).addAll(weights);
        return Dispatch.together(() -> record(operands, inputs.size(), training));
    }

    @Override
    public String toString() {
        return factory;
    }

    private NDList record(NDList operands, int inputCount, boolean training) {
        NDList inputs = operands.subNDList(0, inputCount);
        List<String> names =
                inputs.stream().map(input -> Objects.toString(input.getName(), "")).toList();
        List<RemoteBlock.Layout> described =
                inputs.stream()
                        .map(
                                x ->
                                        new RemoteBlock.Layout(
                                                x.getName(), x.getDataType(), x.getShape()))
                        .toList();
        String engine = inputs.getManager().getEngine().getEngineName();
        if (outputsByInputs.size() > MOST_LAYOUTS) {
            outputsByInputs.clear();
        }
        List<RemoteBlock.Layout> outputs =
                outputsByInputs.computeIfAbsent(
                        List.of(engine, described, training),
                        key -> remote.outputs(engine, described, training));
        Recording recording = Recording.current();
        NDManager manager = inputs.getManager();
        NDArray call =
                recording.record(
                        manager,
                        "call",
                        new Shape(),
                        DataType.FLOAT32,
                        Map.of(
                                "block",
                                remote.handle(),
                                "names",
                                names,
                                "layers",
                                remote.layers(),
                                "training",
                                training,
                                "moves",
                                training && !statisticsAreFrozen()),
                        operands.toArray());
        NDList results = new NDList();
        for (RemoteBlock.Layout output : outputs) {
            NDArray result =
                    recording.record(
                            manager,
                            "output",
                            output.shape(),
                            output.type(),
                            Map.of("index", results.size()),
                            call);
            result.setName(output.name());
            results.add(result);
        }
        return results;
    }

    private static Parameter.Type typeOf(String name, String role) {
        if (role.equals("statistic")) {
            return name.endsWith("var") ? Parameter.Type.RUNNING_VAR : Parameter.Type.RUNNING_MEAN;
        }
        return name.endsWith("bias") ? Parameter.Type.BIAS : Parameter.Type.WEIGHT;
    }

    private boolean statisticsAreFrozen() {
        return parameters.values().stream()
                .filter(
                        parameter ->
                                parameter.getType() == Parameter.Type.RUNNING_MEAN
                                        || parameter.getType() == Parameter.Type.RUNNING_VAR)
                .allMatch(Access::isFrozen);
    }
}
