package dev.trainbridge.internal.array;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Queue;
import java.util.Set;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Function;
import java.util.function.Predicate;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/**
 * The operations that one thread makes while it is open. They are computed when a value or a
 * gradient is needed, all at once, by a {@link Flush}.
 *
 * <p>A recording is open, then parked, then retired. By the time it is parked, all that reads a
 * variable has run, so an update changes no result. It retires when its devices next run for
 * another. The arrays that are <em>kept</em>, because the user can be expected to hold them, then
 * come to the host, and the others lose their values.
 */
public final class Recording implements AutoCloseable {
    private static final ThreadLocal<Recording> CURRENT = new ThreadLocal<>();
    private static final ThreadLocal<Queue<Recording>> PARKED_ON_HOST =
            ThreadLocal.withInitial(ArrayDeque::new);

    private static final AtomicLong OPENED = new AtomicLong();

    // A loss and its evaluators are the last of a batch's nodes.
    private static final int MOST_ECHOED = 256;

    /** Who opened a recording. */
    public enum Purpose {
        /** A few operations whose result is computed at once, on the host. */
        BRIEF,
        /** Finding shapes or exporting. Nothing runs unless it is read. */
        LOOKING,
        INFERENCE,
        /** A predictor's pass. It takes the weights as they are, so any value can be had later. */
        PREDICTING,
        /** A batch of EasyTrain's. Other models' weights get no gradients. */
        TRAINING,
        /** A GradientCollector. */
        COLLECTING,
        /** Evaluators that look at a batch after its pass. */
        MEASURING
    }

    final Purpose purpose;
    final Executor home;
    final Set<Node> rows = Collections.newSetFromMap(new IdentityHashMap<>());
    final List<Node> readers = new ArrayList<>(); // Of variables.
    final List<Node> unmoved = new ArrayList<>(); // They have yet to move batch statistics.
    final Set<Node> handedOut = Collections.newSetFromMap(new IdentityHashMap<>());
    final List<Node.Held> runs = new ArrayList<>();
    Engine engine;
    boolean hasRead;

    private final long number = OPENED.incrementAndGet();
    private final Recording outer = CURRENT.get();
    private final List<Node> nodes = new ArrayList<>(); // With the data that they read.
    private final List<HostArray> made = new ArrayList<>();
    private final List<HostArray> kept = new ArrayList<>();
    private final List<HostArray> predictions = new ArrayList<>();
    private final Map<HostArray, Node> variables = new IdentityHashMap<>();
    private final Map<HostArray, Node> snapshots = new IdentityHashMap<>(); // When predicting.
    private Place place; // Null unless it is a predictor's.
    private Queue<Recording> parking;
    private Recording echoed;
    private int depth;
    private boolean ours;
    private boolean weightsLearn = true;
    private boolean open = true;
    private boolean failed;

    private Recording(Purpose purpose, Executor home) {
        this.purpose = purpose;
        this.home = home;
        depth = purpose == Purpose.COLLECTING || purpose == Purpose.MEASURING ? 0 : 1;
    }

    /** Starts one on this thread. Unless null, the executor runs whatever reads a weight. */
    public static Recording open(Purpose purpose, Executor home) {
        Recording recording = new Recording(purpose, home);
        CURRENT.set(recording);
        return recording;
    }

    /**
     * Starts one for evaluators. An operation that repeats one of an earlier recording, which may
     * be null, is given that one's result, so a loss that is evaluated again costs no crossing.
     */
    public static Recording measuring(Recording earlier) {
        Recording recording = open(Purpose.MEASURING, null);
        recording.echoed = earlier;
        return recording;
    }

    /** Starts one for a predictor. It parks in the queue, and retires those that it finds there. */
    public static Recording predicting(Place place, Queue<Recording> parking) {
        Recording recording = open(Purpose.PREDICTING, null);
        recording.place = place;
        recording.parking = parking;
        return recording;
    }

    /** Returns this thread's recording, or null. */
    public static Recording current() {
        return CURRENT.get();
    }

    /** Tells whether this thread is inside a collector or a training batch. */
    public static boolean isDifferentiating() {
        Recording recording = CURRENT.get();
        return recording != null && recording.differentiates();
    }

    /** Tells whether this thread is after shapes, so that values are unlikely to be read. */
    public static boolean isLooking() {
        Recording recording = CURRENT.get();
        return recording != null && recording.purpose == Purpose.LOOKING;
    }

    /** Returns the shapes that a function gives for zeros. An unknown size is taken for 1. */
    public static Shape[] outputShapes(Function<Function<Shape[], NDList>, NDList> function) {
        Recording recording = open(Purpose.LOOKING, null);
        try (recording;
                NDManager scratch = NDManager.newBaseManager()) {
            UnaryOperator<Shape> known =
                    shape -> new Shape(LongStream.of(shape.getShape()).map(Math::abs).toArray());
            Function<Shape, NDArray> zeros =
                    shape -> recording.zeros(scratch, shape, DataType.FLOAT32);
            return function.apply(
                            shapes -> new NDList(Stream.of(shapes).map(known).map(zeros).toList()))
                    .getShapes();
        }
    }

    /** Runs code, and then computes only those of its arrays that it has not closed. */
    public static void sparingly(Runnable code) {
        try (Recording recording = open(Purpose.LOOKING, null)) {
            recording.depth = 0;
            code.run();
        }
    }

    /** Runs what this thread has recorded on some variables, since they are about to change. */
    public static void beforeChanging(Predicate<HostArray> changing) {
        for (Recording recording = CURRENT.get(); recording != null; recording = recording.outer) {
            recording.letGoOf(changing);
        }
    }

    /** Runs a block's forward pass. What the outermost one returns is the user's. */
    public static NDList insideBlock(Supplier<NDList> forward) {
        Recording recording = CURRENT.get();
        if (recording == null) {
            return forward.get();
        }
        NDList outputs;
        recording.depth++;
        try {
            outputs = forward.get();
        } finally {
            recording.depth--;
        }
        if (recording.depth == 0) {
            outputs.forEach(output -> recording.keep(HostArray.of(output)));
        }
        return outputs;
    }

    /** Returns zeros that take no memory until they are read. */
    public NDArray zeros(NDManager manager, Shape shape, DataType type) {
        return manager.zeros(new Shape(), type).broadcast(shape);
    }

    /**
     * Notes that the first axes of these arrays are a batch's rows, which devices may share out.
     */
    public synchronized void markRows(NDList arrays) {
        for (NDArray array : arrays) {
            if (!array.getShape().isScalar()) {
                rows.add(nodeOf(array));
            }
        }
    }

    /** Has arrays stay readable until the recording retires, however large the graph is. */
    public synchronized void handOut(NDList arrays) {
        for (NDArray array : arrays) {
            handedOut.add(nodeOf(array));
            predictions.add(HostArray.of(array));
        }
    }

    /** Has an array last as long as its manager. A small one comes back with the next run. */
    public synchronized void keep(HostArray array) {
        if (!nodes.isEmpty()) {
            kept.add(array);
        }
    }

    /** Is told that an array has been given one of its nodes, in place. */
    void noteEdit(HostArray array) {
        if (purpose != Purpose.PREDICTING || array.isOlderThan(number)) {
            keep(array);
        }
    }

    /** Tells whether an array was computed here from a variable that takes a gradient. */
    public synchronized boolean needsGradient(NDArray array) {
        Node node = nodeOf(array);
        return node.recording == this && node.needsGradient;
    }

    /** Tells whether an array's gradient would have to go on into an earlier collector's work. */
    public synchronized boolean isCutOff(NDArray array) {
        return nodeOf(array).isCutOff;
    }

    /** Runs the library's own code, none of whose arrays the user can hold. */
    public <T> T unseen(Supplier<T> code) {
        boolean before = ours;
        ours = true;
        try {
            return code.get();
        } finally {
            ours = before;
        }
    }

    /** Takes all that follows for the inside of a block or a loss, as in a training batch. */
    public void enterBatch() {
        depth++;
    }

    /** Gives no gradient to the weights that are used from here on. */
    public void stopWeightsLearning() {
        weightsLearn = false;
    }

    /** Adds an operation on arrays and numbers. */
    public synchronized NDArray record(
            NDManager manager,
            String operation,
            Shape shape,
            DataType type,
            Map<String, ?> attributes,
            Object... operands) {
        Node node = new Node(operation, attributes, shape, type);
        NDArray echo = echoed == null ? null : echoed.repeat(manager, node, operands);
        if (echo != null) {
            return echo;
        }
        node.operands = new Node[operands.length];
        node.gpu = HostArray.gpuOf(operands);
        boolean mayMove = Boolean.TRUE.equals(attributes.get("training"));
        boolean reads = false;
        boolean moves = false;
        for (int i = 0; i < operands.length; i++) {
            Node operand =
                    operands[i] instanceof Number number
                            ? scalar(number, node.operands[0].type)
                            : nodeOf((HostArray) operands[i], mayMove);
            node.operands[i] = operand;
            node.isState |=
                    (operand.shape.equals(shape) || i == 0 && node.isSmall())
                            && isState(operands[i], operand);
            if (operand.recording == this) {
                node.needsGradient |= operand.needsGradient;
                reads |= operand.isVariableOrItsView();
                moves |= Flush.isStatistic(operand);
                node.origin = node.origin == null ? operand.origin : node.origin;
                node.isCutOff |= operand.isCutOff;
            } else {
                node.isCutOff |= operand.origin != null && operand.origin.isUnchanged();
            }
        }
        boolean passesGradient =
                type.isFloating() && !node.isRandom() && !operation.equals("detach");
        node.needsGradient &= passesGradient;
        node.isCutOff &= passesGradient;
        node.origin = passesGradient ? node.origin : null;
        node.viewsVariable = reads && node.isView();
        HostArray array = new HostArray(manager, node);
        engine = engine == null ? manager.getEngine() : engine;
        add(node);
        // A Python block's outputs can be computed only together with the call.
        if (reads && !node.isView() || operation.equals("output")) {
            readers.add(node);
        }
        if (moves && Boolean.TRUE.equals(attributes.get("moves"))) {
            unmoved.add(node);
        }
        if (depth == 0 || node.isState) {
            kept.add(array);
        } else if (!ours) {
            made.add(array);
        }
        return array;
    }

    /** Runs the backward pass or the validation that a goal asks for. */
    public synchronized void pursue(Goal goal) {
        finish(List.of(), goal);
    }

    /** Brings arrays to the host, in the one run that also computes all else that must be. */
    public synchronized void finish(NDList arrays) {
        finish(
                arrays.stream().map(this::nodeOf).filter(node -> node.variable == null).toList(),
                null);
    }

    /** Records a forward pass, computes its outputs, and closes. */
    public NDList compute(Supplier<NDList> forward) {
        try (this) {
            try {
                NDList outputs = forward.get();
                finish(outputs);
                return outputs;
            } catch (RuntimeException | Error e) {
                abandon();
                throw e;
            }
        }
    }

    /** Returns the graph from these inputs to these outputs, with every weight as a parameter. */
    public synchronized Executor.Request describe(NDList inputs, NDList outputs) {
        return new Flush(this, null)
                .describe(
                        inputs.stream().map(this::nodeOf).toList(),
                        outputs.stream().map(this::nodeOf).toList());
    }

    /** Has {@link #close} move no statistics, since the batch has failed. */
    public synchronized void abandon() {
        failed = true;
    }

    @Override
    public void close() {
        if (!open) {
            return;
        }
        if (CURRENT.get() != this) {
            throw new IllegalStateException(
                    "A GradientCollector must be closed by the thread that made it, and outside any"
                            + " block. Use try-with-resources.");
        }
        try {
            if (purpose != Purpose.BRIEF
                    && (purpose != Purpose.PREDICTING || !variables.isEmpty())) {
                runWhatReadsVariables();
            }
        } finally {
            CURRENT.set(outer);
            park();
        }
    }

    /** Retires the recordings in a queue. */
    public static void retireAll(Queue<Recording> parked) {
        for (Recording next = parked.poll(); next != null; next = parked.poll()) {
            next.retire();
        }
    }

    /** Retires this thread's last recording that needed no trainer, which frees what it holds. */
    public static void retireOwn() {
        retireAll(PARKED_ON_HOST.get());
        PARKED_ON_HOST.remove();
    }

    static long opened() {
        return OPENED.get();
    }

    /** Returns the number of this thread's recording, or 0. */
    static long currentNumber() {
        Recording recording = CURRENT.get();
        return recording == null ? 0 : recording.number;
    }

    boolean isOpen() {
        return open;
    }

    boolean differentiates() {
        return purpose == Purpose.TRAINING || purpose == Purpose.COLLECTING;
    }

    /** A listener may run the block, and still read its batch's predictions afterwards. */
    synchronized void keepPredictions() {
        if (differentiates()) {
            kept.addAll(predictions);
        }
    }

    /** Returns the nodes of a graph that devices may share out by their first axes. */
    List<Node> rowsAmong(List<Node> graph, Set<Node> leaves) {
        long count = -1;
        for (Node node : rows) {
            count = Math.max(count, node.shape.head());
        }
        List<Node> found = new ArrayList<>();
        for (Node node : graph) {
            // What follows a read must be split as it will be in backward, for BatchNorm's sake.
            boolean wasRead =
                    node.recording == this
                            && node.isOnHost()
                            && !node.isRandom()
                            && !node.shape.isScalar()
                            && node.shape.head() == count
                            && leaves.contains(node);
            if (wasRead || rows.contains(node)) {
                found.add(node);
            }
        }
        return found;
    }

    /** Marks the input of the executor's first layer, unless rows have been marked. */
    void findRows(Executor executor) {
        if (open && rows.isEmpty()) {
            Predicate<Node> isWeight =
                    node -> node.viewed() != null && executor.indexOf(node.viewed()) >= 0;
            List<Node> layers = new ArrayList<>(readers);
            layers.removeIf(layer -> Stream.of(layer.operands).noneMatch(isWeight));
            Optional.ofNullable(BatchAxis.find(layers)).ifPresent(rows::add);
        }
    }

    /** Brings nodes of this recording to the host. */
    synchronized void settle(List<Node> wanted) {
        List<Node> missing = new ArrayList<>(wanted);
        missing.removeIf(Node::isOnHost);
        if (!missing.isEmpty()) {
            new Flush(this, null).read(missing);
        }
    }

    /** Returns where a graph runs if no trainer runs it: on the first GPU that it names. */
    Place placeOf(List<Node> graph) {
        if (place != null) {
            return place;
        }
        int gpu = -1;
        for (int i = 0; i < graph.size() && gpu < 0; i++) {
            gpu = graph.get(i).recording == this ? graph.get(i).gpu : -1;
        }
        return new Place(engine.getEngineName(), gpu);
    }

    /** Returns the nodes of the arrays that are kept and open, and still need this recording. */
    List<Node> keptNodes() {
        return keptNodes(true);
    }

    /** What was made and never used can only have been meant for later. */
    List<Node> keptNodes(boolean withUnused) {
        List<Node> found = new ArrayList<>();
        for (HostArray array : kept) {
            addIfPending(array.nodeIfOpen(), found);
        }
        for (HostArray array : withUnused ? made : List.<HostArray>of()) {
            Node node = array.nodeIfOpen();
            if (node != null && !node.used) {
                addIfPending(node, found);
            }
        }
        return found;
    }

    /** Returns the node that stands for an array or a number here. */
    Node nodeOf(Object operand) {
        return operand instanceof Number number
                ? scalar(number, DataType.FLOAT64)
                : nodeOf((HostArray) operand, false);
    }

    private Node nodeOf(HostArray array, boolean mayMove) {
        Node node = array.node();
        if (array.isVariable()) {
            boolean moves = mayMove && array.role() == HostArray.Role.STATISTIC;
            return purpose == Purpose.PREDICTING && !moves ? snapshot(array) : variable(array);
        }
        if (node.recording == this) {
            node.used = true;
            return node;
        }
        Node value = array.snapshot();
        nodes.add(value);
        return value;
    }

    /** A trainer's weights are all taken at once, so that they are those of one step. */
    private Node snapshot(HostArray variable) {
        HostArray.Keeper keeper = variable.keeper();
        if (keeper != null && !snapshots.containsKey(variable)) {
            synchronized (keeper) {
                for (HostArray weight : keeper.arrays()) {
                    if (!weight.isReleased()) {
                        snapshots.computeIfAbsent(weight, this::hold);
                    }
                }
            }
        }
        return snapshots.computeIfAbsent(variable, this::hold);
    }

    private Node hold(HostArray variable) {
        nodes.add(variable.snapshot());
        return nodes.get(nodes.size() - 1);
    }

    /** Returns the result of the same operation on the same values, or null if there was none. */
    private synchronized NDArray repeat(NDManager manager, Node wanted, Object[] operands) {
        for (int i = nodes.size() - 1; i >= Math.max(nodes.size() - MOST_ECHOED, 0); i--) {
            Node node = nodes.get(i);
            if (node.recording == this && Repeats.matches(node, wanted, operands)) {
                HostArray array = new HostArray(manager, node);
                kept.add(array);
                return array;
            }
        }
        return null;
    }

    private boolean isState(Object operand, Node node) {
        if (node.recording == this) {
            return node.isState;
        }
        return !rows.contains(node)
                && !((HostArray) operand).isVariable()
                && (node.recording != null || ((HostArray) operand).isOlderThan(number));
    }

    private void addIfPending(Node node, List<Node> found) {
        if (node != null
                && node.recording == this
                && !node.isOnHost()
                && !node.isResident()
                && (node.operands != null || node.held != null)
                && node.bytes() <= Integer.MAX_VALUE
                && !node.operation.equals("call")) {
            found.add(node);
        }
    }

    private Node scalar(Number number, DataType type) {
        return add(Node.scalar(number, type));
    }

    private Node variable(HostArray array) {
        boolean weight = array.role() != HostArray.Role.PLAIN;
        boolean foreign =
                purpose == Purpose.TRAINING
                        && weight
                        && home.indexOf(array) < 0
                        && array.keeper() != null;
        boolean learns = differentiates() && array.hasGradient() && weightsLearn && !foreign;
        Node node = variables.get(array);
        if (node == null || node.needsGradient != learns) {
            node = add(new Node(Node.VARIABLE, Map.of(), array.getShape(), array.getDataType()));
            node.variable = array;
            node.needsGradient = learns;
            if (learns && purpose == Purpose.COLLECTING) {
                node.origin = new Node.Origin(array, array.version());
            }
            variables.put(array, node);
        }
        return node;
    }

    private Node add(Node node) {
        node.recording = this;
        node.serial = nodes.size();
        nodes.add(node.hold());
        return node;
    }

    private void finish(List<Node> wanted, Goal goal) {
        failed = true; // Unless it returns. Closing would else meet the same error again.
        new Flush(this, goal).finish(wanted);
        failed = false;
    }

    private synchronized void runWhatReadsVariables() {
        if (failed || purpose == Purpose.LOOKING) {
            if (failed) {
                made.clear();
            }
            rescue(keptNodes());
        } else {
            List<Node> views = keptNodes();
            views.removeIf(node -> !node.viewsVariable);
            finish(views, null);
        }
    }

    private synchronized void letGoOf(Predicate<HostArray> changing) {
        snapshots.keySet().removeIf(changing);
        if (variables.keySet().stream().noneMatch(changing)) {
            return;
        }
        Predicate<Node> changes =
                node ->
                        node.recording == this
                                && node.viewed() != null
                                && changing.test(node.viewed());
        List<Node> affected =
                readers.stream()
                        .filter(
                                reader ->
                                        !reader.stale
                                                && Stream.of(reader.operands).anyMatch(changes))
                        .toList();
        List<Node> views = keptNodes().stream().filter(changes).toList();
        if (!failed) {
            new Flush(this, null).runReaders(affected, views);
        }
        affected.forEach(reader -> reader.stale = true);
        nodes.stream()
                .filter(node -> node.viewsVariable && changes.test(node))
                .forEach(view -> view.stale = true);
        variables.keySet().removeIf(changing);
    }

    private void park() {
        Set<Executor> executors = new HashSet<>();
        synchronized (this) {
            open = false;
            echoed = null;
            // From here on the variables may change unannounced.
            readers.forEach(reader -> reader.operands = null);
            for (Node node : nodes) {
                if (node.recording == this && node.viewsVariable) {
                    node.operands = null;
                }
            }
            runs.forEach(run -> executors.add(run.executor()));
        }
        if (purpose == Purpose.BRIEF || purpose == Purpose.LOOKING) {
            release();
        } else if (executors.isEmpty()) {
            Queue<Recording> queue = parking == null ? PARKED_ON_HOST.get() : parking;
            retireAll(queue);
            queue.add(this);
        } else {
            executors.forEach(executor -> executor.parked().add(this));
        }
    }

    private synchronized void retire() {
        try {
            for (HostArray array : made) {
                if (array.size() == 1) {
                    kept.add(array);
                }
            }
            rescue(keptNodes());
        } finally {
            release();
        }
    }

    /** Nobody has asked for these yet. Whoever reads one that cannot be had is told so then. */
    private void rescue(List<Node> wanted) {
        try {
            settle(wanted);
        } catch (DataException | EngineException | IllegalStateException e) {
            if (wanted.size() > 1 && !(e instanceof EngineException)) {
                wanted.forEach(node -> rescue(List.of(node)));
            }
        }
    }

    private synchronized void release() {
        for (Node node : nodes) {
            if (node.recording == this) {
                node.operands = null;
                node.held = null;
            }
            node.release();
        }
        runs.forEach(run -> run.executor().forget(run.run()));
        List.of(nodes, made, kept, predictions, readers, unmoved, runs, rows, handedOut)
                .forEach(Collection::clear);
        variables.clear();
        snapshots.clear();
    }
}
