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

/**
 * An array. It points to a {@link Node}, whose values come to a direct buffer when they are first
 * read. An operation in place points it to another.
 *
 * <p>Its {@link Slot} has the node, its {@link Variable} its part in training, and its {@link
 * Sharing} its views.
 */
public final class HostArray implements NDArray {
    private static final int MOST_SHOWN = 100;

    final Slot slot;
    final Variable variable = new Variable(this);
    final Sharing sharing = new Sharing(this);

    private final Shape shape;
    private final DataType type;
    private final HostArray gradientOf; // Null unless it stands for that one's gradient.
    private final long born = Recording.opened();
    private String name;
    private volatile Manager manager;
    private volatile boolean closed;
    private volatile int gpu = -1;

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
        slot = new Slot(node);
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
        ByteBuffer pretended = Recording.noteRead(this);
        return pretended != null ? pretended : Buffers.view(payload().buffer(), byteCount());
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
        if (value.canStayOnCard() && (gpu >= 0 || Dispatch.isDeferred())) {
            value.recording.leaveOnCard(List.of(value));
        } else if (!value.isOnHost() && !value.isLoose()) {
            payload();
        }
        value.isOfAGpu |= gpu >= 0;
        Node held = gradientOf == null ? slot.hold() : value.hold();
        if (held == null) {
            throw closedError();
        }
        held.isWeight |= isVariable();
        return held;
    }

    private Node current() {
        if (!closed) {
            variable.refresh();
        }
        return node();
    }

    /** Returns the trainer whose devices hold it, or null. */
    public Keeper keeper() {
        return variable.keeper();
    }

    /** Throws if it is closed. */
    public void requireOpen() {
        node();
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
        if (shares && copy.node().recording != null) {
            copy.node().recording.keep(copy);
        }
        return copy;
    }

    /** Returns where its gradient gathers, or null if it takes none. */
    public Gradient gradient() {
        return variable.gradient();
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
        Node value = slot.get();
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
        variable.setRequiresGradient(requiresGrad);
    }

    @Override
    public boolean hasGradient() {
        return gradient() != null;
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
        Recording.requireChangeable(this);
        if (!closed && isVariable()) {
            variable.beforeChanging();
        }
        sharing.stop();
        closed = true;
        manager.disown(this);
        slot.empty();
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

    public Role role() {
        return variable.role();
    }

    public boolean isVariable() {
        return role() != Role.PLAIN || hasGradient();
    }

    /** Tells whether its values are a variable's, and would change with them. */
    public boolean followsVariable() {
        return isVariable() || node().viewsVariable;
    }

    /** Returns what it points to now, or throws if it is closed. */
    Node node() {
        sharing.catchUp();
        Node value = closed ? null : gradientOf == null ? slot.get() : storage().node();
        if (value == null) {
            throw closedError();
        }
        return value;
    }

    /** Returns what it points to, or null if it is closed. */
    Node nodeIfOpen() {
        return slot.get();
    }

    /** Returns the array that has its node: itself, or the one in which a gradient gathers. */
    HostArray storage() {
        return gradientOf == null ? this : gradientOf.requireGradient().array();
    }

    /** Gives it, and all that share its elements, the values of a temporary array of its kind. */
    public void assign(HostArray values) {
        node();
        Recording.requireChangeable(this);
        sharing.assign(values);
        if (hasGradient()) {
            gradient().noteUsed();
        }
    }

    /** Gives the values to this array alone. */
    void store(HostArray values) {
        variable.requireEditable();
        if (gradientOf != null) {
            gradientOf.requireGradient().edit(values);
        } else if (isVariable()) {
            variable.edit(values);
        } else {
            Node fresh = values.node();
            Node old = slot.get();
            pointTo(fresh);
            variable.noteChangeWhilePlain();
            if (fresh.recording != null
                    && (fresh.recording != old.recording || !old.needsGradient)) {
                fresh.recording.noteEdit(this);
            }
        }
    }

    void pointTo(Node fresh) {
        if (!slot.replace(fresh)) {
            throw closedError();
        }
    }

    boolean isGradient() {
        return gradientOf != null;
    }

    HostArray gradientOwner() {
        return gradientOf;
    }

    boolean canBeViewed() {
        return !closed && (gradientOf == null || gradientOf.hasGradient() && !gradientOf.closed);
    }

    /** Returns an object that is equal to an earlier one only if the values are the same. */
    Object stamp() {
        return isVariable() ? variable.stamp() : node();
    }

    /** Returns an array of no manager's that goes on in its place. Not for a keeper's. */
    HostArray standIn() {
        Manager own = new Manager(manager.getEngine(), null);
        HostArray standIn = new HostArray(own, slot.get(), shape, type, gradientOf);
        standIn.gpu = gpu;
        standIn.sharing.shareLockOf(sharing);
        return standIn;
    }

    int byteCount() {
        return (int) Limits.bytes(shape, type);
    }

    private Gradient requireGradient() {
        Gradient present = gradient();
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
}
