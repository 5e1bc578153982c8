package dev.trainbridge.internal.session;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.io.File;
import java.lang.ref.Cleaner;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/**
 * A PyTorch module or a Gluon block, as a function of weights that Java holds. Python has it until
 * the managers that it was given to have closed, and makes it again if it is needed after that, or
 * after a crash. Thread-safe.
 */
public final class PythonFunction {
    private static final Cleaner CLEANER = Cleaner.create();
    private static final int MOST_LAYOUTS = 1024;
    private static final int MOST_GUESSED_INPUTS = 6;

    private final String factory;
    private final Map<String, ?> arguments;
    private final List<String> files;
    private final List<RemoteBlock.Weight> weights;
    private final Set<Manager> owners = new HashSet<>();
    private final Map<List<?>, List<RemoteBlock.Layout>> outputsByInputs =
            new ConcurrentHashMap<>();
    private RemoteBlock remote; // Null while Python does not have it.
    private Cleaner.Cleanable forgetting;

    /** Calls the factory now, so that the weights have names before they have values. */
    public PythonFunction(String factory, Map<String, ?> arguments) {
        this.factory = factory;
        this.arguments = new HashMap<>(arguments);
        adopt(RemoteBlock.make(factory, arguments));
        weights = remote.weights();
        files = describeFiles();
    }

    public List<RemoteBlock.Weight> weights() {
        return weights;
    }

    /** Has Python drop it once this manager has closed, and any others that it was given to. */
    public synchronized void closeWith(NDManager manager) {
        if (manager instanceof Manager owner && owner.isOpen() && owners.add(owner)) {
            owner.own(() -> leave(owner));
        }
    }

    /** Returns the values that the factory gave the weights, which will belong to the manager. */
    public List<HostArray> firstValues(NDManager manager, Shape[] inputs) {
        List<Payload> values = remote().firstValues();
        if (values.isEmpty() && !weights.isEmpty()) {
            outputShapes(inputs); // Settles the deferred shapes.
            values = remote().firstValues();
        }
        if (values.size() != weights.size()) {
            throw new DataException(
                    "The model of "
                            + factory
                            + " defers the shape of a weight that its input never reaches. Give"
                            + " that layer its input size.");
        }
        return values.stream().map(each -> HostArray.adopt(manager, each)).toList();
    }

    /** Shapes come without types, so reals are tried first, and then indices in each place. */
    public Shape[] outputShapes(Shape[] shapes) {
        DataException first = null;
        for (int indices = 0;
                indices < 1 << Math.min(shapes.length, MOST_GUESSED_INPUTS);
                indices++) {
            List<RemoteBlock.Layout> inputs = new ArrayList<>();
            for (int i = 0; i < shapes.length; i++) {
                DataType type = (indices >> i & 1) == 0 ? DataType.FLOAT32 : DataType.INT64;
                inputs.add(new RemoteBlock.Layout("", type, shapes[i]));
            }
            try {
                return remote().outputs(null, inputs, false).stream()
                        .map(RemoteBlock.Layout::shape)
                        .toArray(Shape[]::new);
            } catch (DataException e) {
                first = first == null ? e : first;
            }
        }
        throw first;
    }

    /** Runs it on these weights. If it moves them, its batch statistics are written back. */
    public NDList call(NDList inputs, NDList values, boolean training, boolean moves) {
        RemoteBlock block = remote();
        List<RemoteBlock.Layout> outputs = outputsFor(block, inputs, training);
        List<String> names =
                inputs.stream().map(input -> Objects.toString(input.getName(), "")).toList();
        Map<String, ?> attributes =
                Map.of(
                        "block",
                        block.handle(),
                        "layers",
                        block.layers(),
                        "names",
                        names,
                        "training",
                        training,
                        "moves",
                        moves);
        Object[] operands = new NDList(inputs).addAll(values).toArray();
        return Dispatch.recorded(() -> record(inputs.getManager(), attributes, operands, outputs));
    }

    @Override
    public String toString() {
        return factory;
    }

    private List<RemoteBlock.Layout> outputsFor(
            RemoteBlock block, NDList inputs, boolean training) {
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
        return outputsByInputs.computeIfAbsent(
                List.of(engine, described, training),
                key -> block.outputs(engine, described, training));
    }

    private static NDList record(
            NDManager manager,
            Map<String, ?> attributes,
            Object[] operands,
            List<RemoteBlock.Layout> outputs) {
        Recording recording = Recording.current();
        NDArray call =
                recording.record(
                        manager, "call", new Shape(), DataType.FLOAT32, attributes, operands);
        NDList results = new NDList();
        for (RemoteBlock.Layout output : outputs) {
            Map<String, ?> index = Map.of("index", results.size());
            NDArray result =
                    recording.record(manager, "output", output.shape(), output.type(), index, call);
            result.setName(output.name());
            results.add(result);
        }
        return results;
    }

    private synchronized RemoteBlock remote() {
        if (remote == null || !remote.isAlive()) {
            forgetting.clean();
            remote = null;
            requireSame(files.equals(describeFiles()), "a file that it reads has changed");
            RemoteBlock made = RemoteBlock.make(factory, arguments);
            if (!made.weights().equals(weights)) {
                made.forget();
                requireSame(false, "it now has other weights");
            }
            outputsByInputs.clear(); // A probe also settles the shapes that the model defers.
            adopt(made);
        }
        return remote;
    }

    private void adopt(RemoteBlock made) {
        remote = made;
        forgetting = CLEANER.register(this, made::forget);
    }

    private synchronized void leave(Manager owner) {
        if (owners.remove(owner) && owners.isEmpty()) {
            remote = null;
            forgetting.clean();
        }
    }

    private void requireSame(boolean isSame, String change) {
        if (!isSame) {
            throw new EngineException(
                    "Python no longer has the model of "
                            + factory
                            + ", and cannot make the same one again: "
                            + change
                            + ". Make a new model, or load it again.");
        }
    }

    /** Returns the size and the time of each file that an argument names. */
    private List<String> describeFiles() {
        List<String> found = new ArrayList<>();
        for (Object argument : arguments.values()) {
            File file = new File(String.valueOf(argument));
            found.add(file.isFile() ? file.length() + " " + file.lastModified() : "");
        }
        return found;
    }
}
