package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.Set;
import java.util.concurrent.atomic.AtomicLong;

/**
 * An array. It points to a {@link Node}, whose values come to a direct buffer when they are first
 * read. An operation in place points it to another.
 *
 * <p>A <em>variable</em> is a parameter's array, or one that takes gradients. Graphs refer to it,
 * and not to its node, since a trainer's devices may hold newer values.
 */
public final class HostArray implements NDArray {
    private static final int MOST_SHOWN = 100;

    private final Shape shape;
    private final DataType type;
    private final HostArray gradientOf;
    private final AtomicLong edits = new AtomicLong();
    private final AtomicLong receipts = new AtomicLong();
    private final long born = Recording.opened();
    private String name;
    private volatile Node node;
    private volatile Manager manager;
    private volatile Keeper keeper;
    private volatile boolean closed;
    private volatile int gpu = -1;
    private volatile Role role = Role.PLAIN;
    private volatile Gradient gradient; // Null unless it takes one.
    private volatile View view; // Null unless it shares another array's elements.
    private volatile View.Original viewed; // Null unless others share its own.

    /** What an array is to a block. */
    public enum Role {
        PLAIN,
        WEIGHT,
        STATISTIC
    }

    /** A running trainer, whose devices hold newer values than the host. It is its own lock. */
    public interface Keeper {
        Executor executor();

        int steps();

        /** Returns the weights that it keeps. */
        List<HostArray> arrays();

        /** Returns a number that grows whenever the devices' values change. */
        long revision();

        /** Tells whether its BatchNorms take their statistics from the whole batch. */
        boolean synchronises();

        /** Brings the host's values up to date. */
        void refresh();

        /** Brings them up to date for the last time, because another keeper takes over. */
        void handOver();

        /** Moves the pending gradients from the devices to the arrays. */
        void bringGradients();

        /** Is told that a backward pass, which also reaches these others, is about to run. */
        void expectGradients(Set<Keeper> others);
    }

    HostArray(NDManager manager, Node node) {
        this(manager, node, node.shape, node.type, null);
        gpu = node.gpu;
    }

    private HostArray(
            NDManager manager, Node node, Shape shape, DataType type, HostArray gradientOf) {
        this.manager = (Manager) manager;
        this.shape = shape;
        this.type = type;
        this.gradientOf = gradientOf;
        this.node = node == null ? null : node.hold();
        this.manager.own(this);
    }

    /** Takes over a pooled buffer. */
    public static HostArray adopt(NDManager manager, Payload payload) {
        return new HostArray(manager, Node.of(payload));
    }

    /** Makes an array with arbitrary contents. */
    public static HostArray allocate(NDManager manager, Shape shape, DataType type) {
        return adopt(
                manager, new Payload(Buffers.acquire(Limits.requireFit(shape, type)), shape, type));
    }

    public static HostArray of(NDArray array) {
        return (HostArray) array;
    }

    /** Returns a view of the current values. It is valid until the array changes or closes. */
    public ByteBuffer bytes() {
        return Buffers.view(payload().buffer(), byteCount());
    }

    /** Returns the current values, which are computed or fetched if need be. */
    public Payload payload() {
        Node value = current();
        if (!value.isOnHost() && !value.isLoose()) {
            value.recording.settle(List.of(value));
        }
        if (!value.isOnHost()) {
            Transfer.bringHome(List.of(value));
        }
        Payload payload = value.payload();
        if (payload == null) {
            throw closedError();
        }
        return payload;
    }

    /** Tells whether Java has its values, or need only ask their trainer or recording for them. */
    public boolean isOnHost() {
        Node value = node();
        return value.isOnHost() || !value.isLoose() && value.recording != Recording.current();
    }

    /** Returns the GPU on which operations on it are computed, or -1 for the CPU. */
    public int gpu() {
        return gpu;
    }

    /** Sets that GPU. The values go there when they are first used. */
    public void placeOn(int gpu) {
        this.gpu = gpu;
    }

    /** Returns the first GPU among those of some operands, or -1. */
    static int gpuOf(Object[] operands) {
        for (Object operand : operands) {
            if (operand instanceof HostArray array && array.gpu >= 0) {
                return array.gpu;
            }
        }
        return -1;
    }

    /** Returns its present values, which need no recording and stay as they are until released. */
    Node snapshot() {
        Node value = current();
        if (!value.isOnHost() && !value.isLoose()) {
            payload();
        }
        value.isOfAGpu |= gpu >= 0;
        if (gradientOf != null) {
            return value.hold();
        }
        synchronized (this) {
            if (closed) {
                throw closedError();
            }
            node.isWeight |= isVariable();
            return node.hold();
        }
    }

    private Node current() {
        Keeper current = keeper;
        if (current != null && !closed) {
            current.refresh();
        }
        return node();
    }

    /** Copies in a keeper's newer values. */
    public void receive(Payload newer) {
        if (!closed) {
            overwrite(Buffers.view(newer.buffer(), byteCount()));
            receipts.incrementAndGet();
        }
    }

    /** Counts the user's writes to a variable. */
    public long edits() {
        return edits.get();
    }

    /** Ends the present keeper's charge, if there is one. */
    public void reclaim() {
        Keeper current = keeper;
        if (current != null) {
            current.handOver();
        }
    }

    public Keeper keeper() {
        return keeper;
    }

    public void setKeeper(Keeper keeper) {
        this.keeper = keeper;
    }

    /** Throws if it is closed. */
    public void requireOpen() {
        node();
    }

    /** Makes it a parameter's. */
    public void setRole(Role role) {
        becomeVariable();
        payload(); // A model outlives any Python.
        this.role = role;
        if (view != null) {
            stopSharing();
        }
    }

    /** Makes it a batch statistic, unless it is one. */
    public void becomeStatistic() {
        if (role != Role.STATISTIC) {
            setRole(Role.STATISTIC);
        }
    }

    /** Tells whether a duplicate would cost nothing, and be no operation of a graph. */
    public boolean canShare() {
        return !isVariable() && gradientOf == null && !Dispatch.isDeferred();
    }

    /** Returns a duplicate in a manager. It shares the memory of values that cannot change. */
    public NDArray duplicateIn(NDManager other) {
        boolean shares =
                canShare()
                        || size() == 1
                                && !isVariable()
                                && gradientOf == null
                                && !node().viewsVariable;
        HostArray copy = shares ? new HostArray(other, node()) : of(duplicate());
        copy.moveTo(other);
        copy.gpu = gpu;
        if (shares && copy.node.recording != null) {
            copy.node.recording.keep(copy);
        }
        return copy;
    }

    /** Has it share its elements with no other array from now on. */
    public void stopSharing() {
        View left;
        View.Original original;
        synchronized (this) {
            left = view;
            original = viewed;
            view = null;
            viewed = null;
        }
        if (left != null) {
            left.leave(this);
        }
        if (original != null) {
            original.outliveArray();
        }
    }

    /** Returns where its gradient gathers, or null if it takes none. */
    public Gradient gradient() {
        return gradient;
    }

    /** Moves it to a manager, without taking that for a sign that the user will read it. */
    public void moveTo(NDManager newManager) {
        if (newManager != manager) {
            ((Manager) newManager).own(this);
            manager.disown(this);
            manager = (Manager) newManager;
        }
    }

    @Override
    public Shape getShape() {
        return shape;
    }

    @Override
    public DataType getDataType() {
        return type;
    }

    @Override
    public String getName() {
        return name;
    }

    @Override
    public void setName(String name) {
        this.name = name;
    }

    @Override
    public NDManager getManager() {
        return manager;
    }

    @Override
    public void attach(NDManager newManager) {
        moveTo(newManager);
        Node value = node;
        if (value != null && value.recording != null) {
            value.recording.keep(this);
        }
    }

    @Override
    public void detach() {
        attach(new Manager(manager.getEngine(), null));
    }

    @Override
    public void setRequiresGradient(boolean requiresGrad) {
        if (requiresGrad && !type.isFloating()) {
            throw new IllegalArgumentException(
                    "An array of "
                            + type
                            + " cannot have a gradient. Convert it to FLOAT32 first.");
        }
        if (requiresGrad && gradient == null) {
            becomeVariable();
            gradient = new Gradient(this);
        } else if (requiresGrad && role == Role.PLAIN) {
            gradient.clear();
        } else if (!requiresGrad && role == Role.PLAIN && gradient != null) {
            Recording.beforeChanging(variable -> variable == this);
            gradient = null;
        } else if (!requiresGrad) {
            gradient = null;
        }
    }

    @Override
    public boolean hasGradient() {
        return gradient != null;
    }

    @Override
    public NDArray getGradient() {
        node();
        requireGradient();
        HostArray handle = new HostArray(manager, null, shape, type, this);
        handle.gpu = gpu;
        return handle;
    }

    @Override
    public boolean isReleased() {
        return closed;
    }

    @Override
    public void close() {
        if (!closed && isVariable()) {
            Recording.beforeChanging(variable -> variable == this);
        }
        if (view != null || viewed != null) {
            stopSharing();
        }
        Node released;
        synchronized (this) {
            closed = true;
            released = node;
            node = null;
        }
        manager.disown(this);
        if (released != null) {
            released.release();
        }
    }

    @Override
    public String toString() {
        if (closed || size() > MOST_SHOWN) {
            return describe() + (closed ? " (closed)" : "");
        }
        return describe() + "\n" + Arrays.toString(toArray());
    }

    /** Tells whether it was made before the recording of this number was opened. */
    boolean isOlderThan(long recording) {
        return born < recording;
    }

    /** Returns a number that grows whenever its values change. */
    long version() {
        Keeper current = keeper;
        return edits.get() + (current == null ? 0 : current.steps());
    }

    public Role role() {
        return role;
    }

    public boolean isVariable() {
        return role != Role.PLAIN || gradient != null;
    }

    /** Tells whether its values are a variable's, and would change with them. */
    public boolean followsVariable() {
        return isVariable() || node().viewsVariable;
    }

    /** Returns what it points to now, or throws if it is closed. */
    Node node() {
        View shared = view;
        if (shared != null) {
            shared.follow(this);
        }
        Node value =
                closed
                        ? null
                        : gradientOf == null ? node : gradientOf.requireGradient().array().node();
        if (value == null) {
            throw closedError();
        }
        return value;
    }

    /** Returns what it points to, or null if it is closed. */
    Node nodeIfOpen() {
        return node;
    }

    /** Gives it, and all that share its elements, the values of a temporary array of its kind. */
    public void assign(HostArray values) {
        node();
        if (viewed != null) {
            viewed.requireNoParameter();
        }
        if (view != null) {
            view.passOn(values);
        }
        store(values);
        if (gradient != null) {
            gradient.noteUsed();
        }
    }

    /** Gives the values to this array alone. */
    void store(HostArray values) {
        if (gradientOf != null) {
            gradientOf.requireGradient().edit(values);
        } else if (isVariable()
                && role == Role.PLAIN
                && gpu >= 0
                && values.node().recording == null) {
            Recording.beforeChanging(variable -> variable == this);
            swap(values.node()).release();
            edits.incrementAndGet();
        } else if (isVariable()) {
            ByteBuffer newer = values.bytes();
            Recording.beforeChanging(variable -> variable == this);
            write(newer);
        } else {
            Node fresh = values.node();
            Node old = swap(fresh);
            receipts.incrementAndGet(); // For its views, in case it becomes a variable again.
            if (fresh.recording != null
                    && (fresh.recording != old.recording || !old.needsGradient)) {
                fresh.recording.noteEdit(this);
            }
            old.release();
        }
    }

    /** Overwrites a variable's values, which a keeper then takes to its devices. */
    void write(ByteBuffer values) {
        Keeper current = keeper;
        if (current != null) {
            current.refresh();
        }
        overwrite(values);
        edits.incrementAndGet();
    }

    View view() {
        return view;
    }

    void setView(View view) {
        this.view = view;
    }

    synchronized View.Original asOriginal() {
        if (viewed == null) {
            viewed = new View.Original(this);
        }
        return viewed;
    }

    boolean isGradient() {
        return gradientOf != null;
    }

    boolean canBeViewed() {
        return !closed && (gradientOf == null || gradientOf.hasGradient() && !gradientOf.closed);
    }

    /** Returns an object that is equal to an earlier one only if the values are the same. */
    Object stamp() {
        Keeper current = keeper;
        if (!isVariable()) {
            return node();
        }
        return current == null
                ? (Object) (edits.get() + receipts.get())
                : List.of(edits.get(), current, current.revision());
    }

    /** Returns an array of no manager's that goes on in its place. Not for a keeper's. */
    HostArray standIn() {
        HostArray standIn =
                new HostArray(
                        new Manager(manager.getEngine(), null), node, shape, type, gradientOf);
        standIn.gpu = gpu;
        return standIn;
    }

    /** Values that anything else holds, or views have seen, are left as they are, in their node. */
    private synchronized void overwrite(ByteBuffer values) {
        if (closed) {
            return;
        }
        if (node.holders() > 1 || viewed != null || !node.isOnHost()) {
            swap(Node.of(new Payload(Buffers.acquire(byteCount()), shape, type))).release();
        }
        node.freeResidents();
        Buffers.view(node.payload().buffer(), byteCount()).put(values);
    }

    private synchronized Node swap(Node fresh) {
        Node old = node;
        if (old == null) {
            throw closedError();
        }
        node = fresh.hold();
        return old;
    }

    /** A variable needs values that belong to no recording. */
    private void becomeVariable() {
        if (gradientOf != null) {
            throw new IllegalStateException(
                    "A gradient cannot itself be trained. Use a duplicate of it.");
        }
        if (node().recording != null && !isVariable()) {
            try (HostArray copy = Copies.duplicate(this, manager)) {
                swap(copy.node).release();
            }
        } else if (gpu < 0 && !isVariable()) {
            payload();
        }
    }

    private Gradient requireGradient() {
        Gradient present = gradient;
        if (present == null) {
            throw new IllegalStateException(
                    describe()
                            + " has no gradient. Call setRequiresGradient(true) on it, or unfreeze"
                            + " its parameter.");
        }
        return present;
    }

    private IllegalStateException closedError() {
        return new IllegalStateException(
                describe()
                        + " is closed, or its manager or batch is. Attach it to a manager that"
                        + " lives long enough.");
    }

    private String describe() {
        return "ND: " + shape + " " + getDevice() + " " + type;
    }

    private int byteCount() {
        return (int) Limits.bytes(shape, type);
    }
}
