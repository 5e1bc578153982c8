package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;

/**
 * An array's part in training, which for most is none. A <em>variable</em> is a parameter's array,
 * or one that takes gradients. Graphs refer to it, and not to its node, since a trainer's devices
 * may hold newer values.
 */
public final class Variable {
    private final HostArray array;
    private final AtomicLong edits = new AtomicLong();
    private final AtomicLong otherChanges = new AtomicLong();
    private volatile Role role = Role.PLAIN;
    private volatile Gradient gradient; // Null unless it takes one.
    private volatile Keeper keeper;
    private volatile boolean isFrozen;
    private volatile String whyNoEdits; // Null unless it stands for values that are elsewhere.

    Variable(HostArray array) {
        this.array = array;
    }

    public static Variable of(NDArray array) {
        return HostArray.of(array).variable;
    }

    /** Makes it a parameter's. */
    public void setRole(Role role) {
        takeValuesOutOfRecording();
        array.payload(); // A model outlives any Python.
        this.role = role;
        if (array.sharing.isView()) {
            array.sharing.stop();
        }
    }

    /** Makes it a batch statistic, unless it is one. */
    public void becomeStatistic() {
        if (role != Role.STATISTIC) {
            setRole(Role.STATISTIC);
        }
    }

    /** Tells a parameter that the user has frozen from one that never takes a gradient. */
    public boolean isFrozen() {
        return isFrozen;
    }

    public void setFrozen(boolean isFrozen) {
        this.isFrozen = isFrozen;
    }

    /** Has every edit throw, with this message. */
    public void refuseEdits(String why) {
        whyNoEdits = why;
    }

    public void setKeeper(Keeper keeper) {
        this.keeper = keeper;
    }

    /** Ends the present keeper's charge, if there is one. */
    public void reclaim() {
        Keeper current = keeper;
        if (current != null) {
            current.handOver();
        }
    }

    /** Copies in a keeper's newer values. */
    public void receive(Payload newer) {
        overwrite(Buffers.view(newer.buffer(), array.byteCount()));
        otherChanges.incrementAndGet();
    }

    /** Counts the user's writes. */
    public long edits() {
        return edits.get();
    }

    Role role() {
        return role;
    }

    Keeper keeper() {
        return keeper;
    }

    Gradient gradient() {
        return gradient;
    }

    void setRequiresGradient(boolean requires) {
        if (requires && !array.getDataType().isFloating()) {
            if (role == Role.STATISTIC) {
                return; // Thawing a block asks this of its count of batches too.
            }
            throw new IllegalArgumentException(
                    "An array of "
                            + array.getDataType()
                            + " cannot have a gradient. Convert it to FLOAT32 first.");
        }
        if (requires && gradient == null) {
            takeValuesOutOfRecording();
            gradient = new Gradient(array);
        } else if (requires && role == Role.PLAIN) {
            gradient.clear();
        } else if (!requires) {
            if (role == Role.PLAIN && gradient != null) {
                beforeChanging();
            }
            gradient = null;
        }
    }

    void requireEditable() {
        if (whyNoEdits != null) {
            throw new IllegalStateException(whyNoEdits);
        }
    }

    /** Brings the host's values up to date. */
    void refresh() {
        Keeper current = keeper;
        if (current != null) {
            current.refresh();
        }
    }

    /** Runs what this thread has recorded on its present values. */
    void beforeChanging() {
        Recording.beforeChanging(changing -> changing == array);
    }

    /** Takes the values of another array. */
    void edit(HostArray values) {
        if (role == Role.PLAIN && array.gpu() >= 0 && values.node().recording == null) {
            beforeChanging();
            array.pointTo(values.node());
            edits.incrementAndGet();
        } else {
            ByteBuffer newer = values.bytes();
            beforeChanging();
            write(newer);
        }
    }

    /** Overwrites its values, which a keeper then takes to its devices. */
    void write(ByteBuffer values) {
        refresh();
        overwrite(values);
        edits.incrementAndGet();
    }

    /** Its views must see this, in case it becomes a variable again. */
    void noteChangeWhilePlain() {
        otherChanges.incrementAndGet();
    }

    /** Returns a number that grows whenever it is edited or stepped. */
    long version() {
        Keeper current = keeper;
        return edits.get() + (current == null ? 0 : current.steps());
    }

    /** Returns an object that is equal to an earlier one only if the values are the same. */
    Object stamp() {
        Keeper current = keeper;
        return current == null
                ? (Object) (edits.get() + otherChanges.get())
                : List.of(edits.get(), current, current.revision());
    }

    /** Values that views have seen are left as they are, in their node. */
    private void overwrite(ByteBuffer values) {
        array.slot.overwrite(values, !array.sharing.isViewed());
    }

    private void takeValuesOutOfRecording() {
        if (array.isGradient()) {
            throw new IllegalStateException(
                    "A gradient cannot itself be trained. Use a duplicate of it.");
        }
        if (array.node().recording != null && !array.isVariable()) {
            try (HostArray copy = Copies.duplicate(array, array.getManager())) {
                array.pointTo(copy.node());
            }
        } else if (array.gpu() < 0 && !array.isVariable()) {
            array.payload();
        }
    }
}
