package dev.trainbridge.internal.session;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.array.BlockCall;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Sharing;
import dev.trainbridge.internal.array.View;
import dev.trainbridge.internal.ops.Assignment;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.internal.remote.RemoteBlock.Layout;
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
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/**
 * A PyTorch module or a Gluon block, as a function of weights that Java holds. Python has it until
 * the managers that it was given to have closed, and makes it again if it is needed after that, or
 * after a crash. Thread-safe.
 */
public sealed class PythonFunction permits PretrainedFunction {
    private static final Cleaner CLEANER = Cleaner.create();
    private static final int MOST_LAYOUTS = 1024;
    private static final int MOST_GUESSED_INPUTS = 6;
    private static final String EDITED = "edited_input:"; // As Python names such an output.
    private static final Pattern SHARED = Pattern.compile("(?s)shared_input:(\\d+):(\\w+):(.*)");

    private final RemoteBlock.Recipe recipe;
    private final List<String> files;
    private final RemoteBlock first;
    private final Set<Manager> owners = new HashSet<>();
    private final Map<List<?>, List<Layout>> outputsByInputs = new ConcurrentHashMap<>();
    private RemoteBlock remote; // Null while Python does not have it.
    private Cleaner.Cleanable forgetting;

    /** Makes the model now, so that the weights have names before they have values. */
    public PythonFunction(RemoteBlock.Kind kind, String source, Map<String, ?> arguments) {
        long seed = Randomness.stream().nextLong(1L << 62);
        String likely = Engine.getInstance().getEngineName();
        recipe = new RemoteBlock.Recipe(kind, source, new HashMap<>(arguments), seed, likely);
        first = RemoteBlock.make(recipe);
        remote = first;
        forgetting = CLEANER.register(this, first::forget);
        files = describeFiles();
    }

    public List<RemoteBlock.Weight> weights() {
        return first.weights();
    }

    /** Has Python drop it once this manager has closed, and any others that it was given to. */
    public synchronized void closeWith(NDManager manager) {
        if (manager instanceof Manager owner && owner.isOpen() && owners.add(owner)) {
            owner.own(() -> leave(owner));
        }
    }

    /** Has Python drop it now. */
    public synchronized void drop() {
        remote = null;
        forgetting.clean();
    }

    /** Returns the values that the weights were made with, which will belong to the manager. */
    public List<HostArray> firstValues(NDManager manager, Shape[] inputs) {
        List<Integer> indices = IntStream.range(0, weights().size()).boxed().toList();
        List<HostArray> values = firstValues(manager, indices);
        if (values.size() != indices.size()) {
            outputShapes(inputs); // Settles the deferred shapes.
            values = firstValues(manager, indices);
        }
        if (values.size() != indices.size()) {
            throw new DataException(
                    "The model of "
                            + this
                            + " defers the shape of a weight that its input never reaches. Give"
                            + " that layer its input size.");
        }
        return values;
    }

    /** Does the same for some weights, whose shapes are not deferred. */
    public List<HostArray> firstValues(NDManager manager, List<Integer> indices) {
        return remote().firstValues(indices).stream()
                .map(x -> HostArray.adopt(manager, x))
                .toList();
    }

    /**
     * Shapes come without types and values, so reals are tried first, and then indices in each
     * place: ones, as DJL does, and then zeros.
     */
    public Shape[] outputShapes(Shape[] shapes) {
        DataException failure = null;
        int typings = 1 << Math.min(shapes.length, MOST_GUESSED_INPUTS);
        for (int attempt = 0; attempt < 2 * typings; attempt++) {
            List<Layout> inputs = new ArrayList<>();
            for (int i = 0; i < shapes.length; i++) {
                boolean isIndex = (attempt % typings >> i & 1) == 1;
                inputs.add(new Layout("", isIndex ? DataType.INT64 : DataType.FLOAT32, shapes[i]));
            }
            try {
                return remote().guess(inputs, attempt < typings ? 1 : 0).stream()
                        .filter(output -> !isAnEdit(output.name()))
                        .map(Layout::shape)
                        .toArray(Shape[]::new);
            } catch (DataException e) {
                failure = failure == null ? e : failure;
            }
        }
        throw failure;
    }

    /** Runs it on these weights. If it moves them, its batch statistics are written back. */
    public NDList call(
            NDList inputs, List<? extends NDArray> values, boolean training, boolean moves) {
        Map<String, Object> how = new HashMap<>(Map.of("training", training, "moves", moves));
        List<Integer> firsts = inputs.stream().map(inputs::indexOf).toList();
        if (Set.copyOf(firsts).size() < inputs.size()) {
            how.put("firsts", firsts);
        }
        NDList given = new NDList();
        inputs.forEach(input -> given.add(standInFor(input)));
        NDList outputs = new NDList();
        for (NDArray output : call(given, values, how)) {
            if (!isAnEdit(output.getName())) {
                outputs.add(output);
                continue;
            }
            int index = Integer.parseInt(output.getName().substring(EDITED.length()));
            if (firsts.get(index) == index) {
                requireExactEdit(inputs, index, output);
                if (given.get(index) != inputs.get(index)) {
                    HostArray.of(given.get(index)).payload(); // While it can still be computed.
                }
                Assignment.overwrite(inputs.get(index), output);
            }
        }
        outputs.forEach(output -> linkIfShared(inputs, output));
        return outputs;
    }

    @Override
    public String toString() {
        return recipe.source();
    }

    /** Returns the outputs for such inputs, if they are known without a call, and else null. */
    List<Layout> foresee(List<String> names, List<Layout> inputs) {
        return null;
    }

    /** Tells whether a trainer that is in use has shards of it. */
    boolean isSharded() {
        return false;
    }

    static List<Integer> indicesOf(List<? extends NDArray> values) {
        return IntStream.range(0, values.size())
                .filter(i -> values.get(i) != null)
                .boxed()
                .toList();
    }

    final NDList call(NDList inputs, List<? extends NDArray> values, Map<String, ?> how) {
        Session.requireData(inputs);
        RemoteBlock block = remote();
        NDManager manager = inputs.getManager();
        requireEngine(manager.getEngine().getEngineName());
        List<Layout> described =
                inputs.stream()
                        .map(x -> new Layout(x.getName(), x.getDataType(), x.getShape()))
                        .toList();
        List<String> names = described.stream().map(x -> Objects.toString(x.name(), "")).toList();
        Map<String, Object> attributes = new HashMap<>(how);
        attributes.putAll(
                Map.of("block", block.handle(), "layers", block.layers(), "names", names));
        if (isSharded()) {
            attributes.put("sharded", true);
        }
        Object[] operands =
                Stream.concat(inputs.stream(), values.stream().filter(Objects::nonNull)).toArray();
        if (operands.length < inputs.size() + values.size()) {
            attributes.put("given", indicesOf(values));
        }
        List<?> key = List.of(described, how);
        if (!outputsByInputs.containsKey(key) && !how.containsKey("generate")) {
            Optional.ofNullable(foresee(names, described)).ifPresent(found -> note(key, found));
        }
        List<Layout> known = outputsByInputs.get(key);
        return Dispatch.recorded(
                () ->
                        BlockCall.record(
                                manager, attributes, operands, known, found -> note(key, found)));
    }

    private static boolean isAnEdit(String output) {
        return output != null && output.startsWith(EDITED);
    }

    /** A script's output may be a view of an input, which Python says before its name. */
    private void linkIfShared(NDList inputs, NDArray output) {
        Matcher mark = SHARED.matcher(Objects.toString(output.getName(), ""));
        if (!mark.matches()) {
            return;
        }
        output.setName(mark.group(3).isEmpty() ? null : mark.group(3));
        HostArray input = HostArray.of(inputs.get(Integer.parseInt(mark.group(1))));
        Shape shape = output.getShape();
        boolean isWhole = mark.group(2).equals("whole") && output.size() == input.size();
        String refusal =
                "The model of "
                        + this
                        + " has returned a view of an input, and an edit of one cannot reach the"
                        + " other. Edit a duplicate, or have the script return a clone().";
        dev.trainbridge.internal.ops.Layout.link(
                new View.Source(input),
                HostArray.of(output),
                layout -> isWhole ? layout.reshape(shape) : layout.unknown(shape, refusal));
    }

    /** Backward needs a frozen parameter as it was before a script's edit. */
    private NDArray standInFor(NDArray input) {
        if (recipe.kind() != RemoteBlock.Kind.SCRIPT
                || !isVariableOfAPass(input)
                || Recording.current().needsGradient(input)) {
            return input;
        }
        NDArray copy = input.duplicate();
        copy.setName(input.getName());
        return copy;
    }

    private static boolean isVariableOfAPass(NDArray array) {
        return Recording.isDifferentiating() && HostArray.of(array).followsVariable();
    }

    private void requireExactEdit(NDList inputs, int index, NDArray edited) {
        HostArray input = HostArray.of(inputs.get(index));
        Sharing sharing = Sharing.of(input);
        String obstacle;
        if (!edited.getShape().equals(input.getShape())) {
            obstacle = "an array cannot change its shape, here to " + edited.getShape();
        } else if (isVariableOfAPass(input) && Recording.current().needsGradient(input)) {
            obstacle = "that array takes a gradient";
        } else if (inputs.stream().anyMatch(x -> x != input && sharing.overlaps(HostArray.of(x)))) {
            obstacle = "another input is a view of the same elements, and would miss the edit";
        } else {
            return;
        }
        throw new DataException(
                String.format(
                        "The model of %s edits its input %d in place, but %s. Have the script edit"
                                + " a clone() of that input.",
                        this, index, obstacle));
    }

    private void note(List<?> inputs, List<Layout> outputs) {
        if (outputsByInputs.size() > MOST_LAYOUTS) {
            outputsByInputs.clear();
        }
        outputsByInputs.put(inputs, outputs);
    }

    final synchronized RemoteBlock remote() {
        if (remote == null || !remote.isAlive()) {
            forgetting.clean();
            remote = null;
            requireSame(files.equals(describeFiles()), "a file that it reads has changed");
            RemoteBlock made = RemoteBlock.make(recipe);
            boolean hasSameWeights = made.weights().equals(weights());
            if (!hasSameWeights || made.digest() != first.digest()) {
                made.forget();
                requireSame(hasSameWeights, "it now has other weights");
                requireSame(false, "a tensor that is no weight or saved buffer has other values");
            }
            outputsByInputs.clear(); // A look also tells Python what the model draws.
            remote = made;
            forgetting = CLEANER.register(this, made::forget);
        }
        return remote;
    }

    private synchronized void leave(Manager owner) {
        if (owners.remove(owner) && owners.isEmpty()) {
            drop();
        }
    }

    private void requireEngine(String engine) {
        if (!engine.equals(first.engine())) {
            throw new EngineException(
                    "The model of "
                            + this
                            + " is not of the "
                            + engine
                            + " engine. Name the other engine in Model.newInstance.");
        }
    }

    private void requireSame(boolean isSame, String change) {
        if (!isSame) {
            throw new EngineException(
                    "Python no longer has the model of "
                            + this
                            + ", and cannot make the same one again: "
                            + change
                            + ". Make a new model, or load it again.");
        }
    }

    /** Returns the size and the time of each file that the source or an argument names. */
    private List<String> describeFiles() {
        return Stream.concat(Stream.of(recipe.source()), recipe.arguments().values().stream())
                .map(argument -> new File(String.valueOf(argument)))
                .map(file -> file.isFile() ? file.length() + " " + file.lastModified() : "")
                .toList();
    }
}
