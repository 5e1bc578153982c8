package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Comparator;
import java.util.Deque;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * A value that never changes: data, or an operation that a {@link Recording} or a {@link Backlog}
 * holds. Once an operation has run, its result is on the host, with a trainer's devices, or a
 * {@link Resident} of one device.
 */
public final class Node {
    static final String DATA = "input";
    static final String VARIABLE = "variable";
    static final String SCALAR = "scalar";
    static final Node[] NONE = {};
    // Results up to this size come back with their run, which saves a crossing if they are read.
    static final int SMALL_BYTES = 16 << 10;
    static final Comparator<Node> AS_RECORDED = (a, b) -> Long.compare(a.serial, b.serial);

    private static final Shape NO_AXES = new Shape();
    // Engines give views for these, which change when the memory under them does.
    private static final Set<String> VIEWS =
            Set.of("reshape", "transpose", "broadcast", "narrow", "detach");
    private static final Set<String> RANDOM = Set.of("normal", "uniform", "dropout_mask");

    final String operation;
    final Map<String, ?> attributes;
    final Shape shape;
    final DataType type;

    private final boolean isView;
    private final boolean isRandom;

    // The rest belongs to the recording, which is null for data, and is guarded by it.
    Recording recording;
    long serial;
    Node[] operands = NONE; // Null once the value can no longer be computed.
    HostArray variable;
    Number scalar;
    BlockCall call; // Null unless it is one.
    Held held;
    boolean needsGradient;
    Origin origin; // Null once a backward pass has gone through it.
    boolean isCutOff; // A part of its gradient would have to go on into an earlier collector.
    boolean viewsVariable;
    boolean used;
    boolean isState; // It carries on from an array that is older than its recording.
    boolean isOfOneRank; // A block has made it of its rank's rows together.
    boolean isInBlock;
    boolean isTried; // A trial has shown that its numbers owe nothing to the rows.
    boolean ran;
    boolean stale; // A variable that it read has changed since.

    int gpu = -1; // On which it is computed, if no trainer does that.
    int uses; // How often its values have been sent or copied. Threads may miscount.
    boolean isWeight; // These are, or were, the values of a variable.
    boolean isOfAGpu; // An array that has them says that it is on one.
    volatile Backlog backlog; // Null unless it waits there.
    Place place; // Where it waits to be computed.
    final Object uploading = new Object();

    private volatile List<Resident> residents = List.of();
    private volatile ByteBuffer buffer;
    private int holders;

    /** Where devices keep a result. */
    record Held(Executor executor, long run, int position) {}

    /** One of the variables that a result was computed from, as it was then. */
    record Origin(HostArray variable, long version) {
        boolean isUnchanged() {
            return variable.hasGradient() && !hasMoved();
        }

        boolean hasMoved() {
            return Variable.of(variable).version() != version;
        }
    }

    Node(String operation, Map<String, ?> attributes, Shape shape, DataType type) {
        this.operation = operation;
        this.attributes = attributes;
        this.shape = shape;
        this.type = type;
        isView = VIEWS.contains(operation);
        isRandom = RANDOM.contains(operation);
    }

    static Node scalar(Number number, DataType type) {
        Node node = new Node(SCALAR, Map.of(), NO_AXES, type);
        node.scalar = number;
        return node;
    }

    /** Makes one for values that are yet to come. */
    static Node like(Node other) {
        return new Node(DATA, Map.of(), other.shape, other.type);
    }

    static Node of(Payload payload) {
        Node node = new Node(DATA, Map.of(), payload.shape(), payload.type());
        node.buffer = payload.buffer();
        return node;
    }

    boolean isView() {
        return isView;
    }

    /** Such a node must run only once, so its result is always kept. */
    boolean isRandom() {
        return isRandom;
    }

    boolean isOnHost() {
        return buffer != null;
    }

    boolean isResident() {
        return !residents.isEmpty();
    }

    boolean hasValue() {
        return buffer != null || held != null || isResident();
    }

    /** Tells whether its values can be had without any recording. */
    boolean isLoose() {
        return recording == null || isResident();
    }

    /**
     * Tells whether a pass that has ended has its values on cards, from which they need not come to
     * the host for the next. Small ones are quicker to send than to ask for.
     */
    boolean canStayOnCard() {
        return recording != null
                && recording.card != null
                && !recording.isOpen()
                && !isSmall()
                && !isResident()
                && (held != null || !isOnHost());
    }

    boolean isSmall() {
        return bytes() <= SMALL_BYTES;
    }

    /** Returns its copy on a device, or null. With no place, any will do. */
    Resident residentAt(Place place) {
        for (Resident resident : residents) {
            if ((place == null || resident.place.equals(place)) && resident.python.isAlive()) {
                return resident;
            }
        }
        return null;
    }

    /** Takes on a copy, in place of any whose Python has ended. */
    synchronized void add(Resident resident) {
        if (holders == 0 || residentAt(resident.place) != null) {
            resident.free();
            return;
        }
        List<Resident> all = new ArrayList<>(List.of(resident));
        for (Resident other : residents) {
            if (other.python.isAlive()) {
                all.add(other);
            } else {
                other.free();
            }
        }
        residents = all;
    }

    synchronized void freeResidents() {
        residents.forEach(Resident::free);
        residents = List.of();
    }

    boolean isVariableOrItsView() {
        return variable != null || viewsVariable;
    }

    /** Returns the variable that it is, or views. */
    HostArray viewed() {
        return viewsVariable && operands != null ? operands[0].viewed() : variable;
    }

    double bytes() {
        return Limits.bytes(shape, type);
    }

    /** Returns the values, if they are on the host, and else null. */
    Payload payload() {
        ByteBuffer values = buffer;
        return values == null ? null : new Payload(values, shape, type);
    }

    /** Takes over a pooled buffer. */
    synchronized void fill(ByteBuffer values) {
        if (buffer == null) {
            buffer = values;
            residents.forEach(Resident::releasePython);
        } else {
            Buffers.release(values);
        }
    }

    synchronized Node hold() {
        holders++;
        return this;
    }

    synchronized int holders() {
        return holders;
    }

    /** Holds it, unless its last holder has let go. */
    synchronized boolean holdIfAlive() {
        return holders > 0 && hold() == this;
    }

    /** The last holder frees the memory, and lets go of the operands that it was waiting with. */
    void release() {
        Node[] freed = releaseOwn();
        if (freed.length > 0) {
            Deque<Node> next = new ArrayDeque<>(Arrays.asList(freed));
            while (!next.isEmpty()) {
                Collections.addAll(next, next.pop().releaseOwn());
            }
        }
    }

    /** Takes it out of its backlog, and returns the operands that it held there. */
    synchronized Node[] stopWaiting() {
        if (backlog == null) {
            return NONE;
        }
        Node[] waitedWith = operands;
        operands = NONE;
        backlog = null;
        return waitedWith;
    }

    private synchronized Node[] releaseOwn() {
        if (--holders > 0) {
            return NONE;
        }
        if (buffer != null) {
            Buffers.release(buffer);
            buffer = null;
        }
        freeResidents();
        return stopWaiting();
    }
}
