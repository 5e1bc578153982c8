package dev.trainbridge.internal.array;

import dev.trainbridge.engine.Engine;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.IntToLongFunction;
import java.util.function.Predicate;
import java.util.function.Supplier;

/**
 * The operations that one thread makes while it is open. They are computed when a value or a
 * gradient is needed, all at once, by a {@link Flush}.
 *
 * <p>By the time it closes, all that reads a variable has run, so an update changes no result.
 * {@link Retirement} says what becomes of it then.
 */
public final class Recording implements AutoCloseable {
    private static final ThreadLocal<Recording> CURRENT = new ThreadLocal<>();
    private static final AtomicLong OPENED = new AtomicLong();

    /** Who opened a recording. */
    public enum Purpose {
        /** A few operations whose result is computed at once, on the host. */
        BRIEF,
        /** Finding shapes or exporting. Nothing runs unless it is read. */
        LOOKING,
        /** The same, for a call of ours that must leave the user's arrays as they are. */
        TRYING,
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
    final List<Node> nodes = new ArrayList<>(); // With the data that they read.
    final RowMarks rows = new RowMarks(this);
    final Reads reads = new Reads(this);
    final VariableReads variables = new VariableReads(this);
    final KeptArrays kept = new KeptArrays(this);
    final List<Node.Held> runs = new ArrayList<>();
    Engine engine;
    volatile Place card; // Null unless a trainer has run it whose results can stay on one.
    boolean hasRead;

    private final long number = OPENED.incrementAndGet();
    private final Recording outer = CURRENT.get();
    private Place place; // Null unless it is a predictor's.
    private Queue<Recording> parking;
    private Recording echoed;
    private int depth;
    private boolean ours;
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
        return recording != null && recording.onlyLooks();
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
            synchronized (recording) {
                recording.variables.letGoOf(changing);
            }
        }
    }

    /** Is told that a mask has chosen these positions, whose number is then a count of items. */
    public static void noteSelection(NDArray positions, NDArray mask) {
        Recording recording = CURRENT.get();
        if (recording != null) {
            synchronized (recording) {
                recording.rows.noteSelection(
                        HostArray.of(positions).node(), HostArray.of(mask).node());
            }
        }
    }

    /** Returns the bytes that a call of ours is to read in place of an array's own, or null. */
    static ByteBuffer noteRead(HostArray array) {
        Recording recording = CURRENT.get();
        if (recording == null) {
            return null;
        }
        synchronized (recording) {
            return recording.reads.note(array, array.isOlderThan(recording.number));
        }
    }

    /** Ends a call of ours that is about to change or close an array that outlasts it. */
    static void requireChangeable(HostArray array) {
        Recording recording = CURRENT.get();
        if (recording != null
                && recording.purpose == Purpose.TRYING
                && array.isOlderThan(recording.number)) {
            throw new IllegalStateException("A trial call cannot change an older array.");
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

    /**
     * Notes that the first axes of these arrays are a batch's rows, which devices may share out.
     */
    public synchronized void markRows(NDList arrays) {
        for (NDArray array : arrays) {
            if (!array.getShape().isScalar()) {
                rows.mark(nodeOf(array));
            }
        }
    }

    /** Has arrays stay readable until the recording retires, however large the graph is. */
    public synchronized void handOut(NDList arrays) {
        for (NDArray array : arrays) {
            kept.handOut(HostArray.of(array), nodeOf(array));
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

    /** Has each single sum that is read from here on give a number, by its order among them. */
    public synchronized void pretendCounts(IntToLongFunction counts) {
        reads.pretence = counts;
    }

    /** Gives no gradient to the weights that are used from here on. */
    public void stopWeightsLearning() {
        variables.stopWeightsLearning();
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
        NDArray echo = echoed == null ? null : Repeats.find(echoed, manager, node, operands);
        if (echo != null) {
            return echo;
        }
        node.operands = new Node[operands.length];
        node.gpu = HostArray.gpuOf(operands);
        node.isInBlock = depth > 0;
        boolean mayMove = Boolean.TRUE.equals(attributes.get("training"));
        boolean readsVariable = false;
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
                readsVariable |= operand.isVariableOrItsView();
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
        node.viewsVariable = readsVariable && node.isView();
        HostArray array = new HostArray(manager, node);
        engine = engine == null ? manager.getEngine() : engine;
        add(node);
        // A Python block's outputs can be computed only together with the call.
        if (readsVariable && !node.isView() || operation.equals("output")) {
            variables.readers.add(node);
        }
        if (moves && Boolean.TRUE.equals(attributes.get("moves"))) {
            variables.unmoved.add(node);
        }
        if (depth == 0 || node.isState) {
            kept.add(array);
        } else if (!ours) {
            kept.addInner(array);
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
                    && (purpose != Purpose.PREDICTING || !variables.areAllSnapshots())) {
                runWhatReadsVariables();
            }
        } finally {
            CURRENT.set(outer);
            synchronized (this) {
                open = false;
                echoed = null;
                variables.end();
            }
            Retirement.park(this, parking);
        }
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

    /** Tells whether the user's code is inside a batch or a block, and so calls no backward. */
    boolean isInBatch() {
        return depth > 0;
    }

    boolean hasFailed() {
        return failed;
    }

    boolean onlyLooks() {
        return purpose == Purpose.LOOKING || purpose == Purpose.TRYING;
    }

    boolean differentiates() {
        return purpose == Purpose.TRAINING || purpose == Purpose.COLLECTING;
    }

    /** A listener may run the block, and still read its batch's predictions afterwards. */
    synchronized void keepPredictions() {
        if (differentiates()) {
            kept.keepPredictions();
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

    /** Has nodes' values put where their trainer's next pass can read them. */
    synchronized void leaveOnCard(List<Node> wanted) {
        new Flush(this, null).leaveOnCard(wanted);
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

    /** Returns the node that stands for an array or a number here. */
    Node nodeOf(Object operand) {
        return operand instanceof Number number
                ? scalar(number, DataType.FLOAT64)
                : nodeOf((HostArray) operand, false);
    }

    /** Returns an array's present values, which stay as they are until this recording retires. */
    Node holdValuesOf(HostArray array) {
        Node value = array.snapshot();
        nodes.add(value);
        if (value.recording == null && !array.isOlderThan(number)) {
            reads.made.add(value);
        }
        return value;
    }

    Node add(Node node) {
        node.recording = this;
        node.serial = nodes.size();
        nodes.add(node.hold());
        return node;
    }

    /** Lets go of all its values, here and on the devices. */
    synchronized void release() {
        for (Node node : nodes) {
            if (node.recording == this) {
                node.operands = null;
                node.held = null;
            }
            node.release();
        }
        runs.forEach(run -> run.executor().forget(run.run()));
        nodes.clear();
        runs.clear();
        rows.clear();
        reads.clear();
        variables.clear();
        kept.clear();
    }

    private Node nodeOf(HostArray array, boolean mayMove) {
        Node node = array.node();
        if (array.isVariable()) {
            return variables.nodeOf(array, mayMove);
        }
        if (node.recording == this) {
            node.used = true;
            return node;
        }
        return holdValuesOf(array);
    }

    private boolean isState(Object operand, Node node) {
        if (node.recording == this) {
            return node.isState;
        }
        return !rows.contains(node)
                && !((HostArray) operand).isVariable()
                && (node.recording != null || ((HostArray) operand).isOlderThan(number));
    }

    private Node scalar(Number number, DataType type) {
        return add(Node.scalar(number, type));
    }

    private void finish(List<Node> wanted, Goal goal) {
        failed = true; // Unless it returns. Closing would else meet the same error again.
        new Flush(this, goal).finish(wanted);
        failed = false;
    }

    private synchronized void runWhatReadsVariables() {
        if (failed || onlyLooks()) {
            if (failed) {
                kept.forgetInner();
            }
            Retirement.rescue(this, kept.pendingNodes());
        } else {
            List<Node> views = kept.pendingNodes();
            views.removeIf(node -> !node.viewsVariable);
            finish(views, null);
        }
    }
}
