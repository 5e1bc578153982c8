package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.Comparator;
import java.util.Map;
import java.util.Set;

/**
 * A value that never changes: data on the host, or an operation that a {@link Recording} holds.
 * Once an operation has run, its result is on the host, or still with the devices.
 */
public final class Node {
    static final String DATA = "input";
    static final String VARIABLE = "variable";
    static final String SCALAR = "scalar";
    static final Node[] NONE = {};
    static final Comparator<Node> AS_RECORDED = (a, b) -> Integer.compare(a.serial, b.serial);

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
    int serial;
    Node[] operands = NONE; // Null once the value can no longer be computed.
    HostArray variable;
    Number scalar;
    Held held;
    boolean needsGradient;
    Origin origin; // Null once a backward pass has gone through it.
    boolean isCutOff; // A part of its gradient would have to go on into an earlier collector.
    boolean viewsVariable;
    boolean used;
    boolean isState; // It carries on from an array that is older than its recording.
    boolean ran;
    boolean stale; // A variable that it read has changed since.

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
            return variable.version() != version;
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

    boolean hasValue() {
        return buffer != null || held != null;
    }

    /** Tells whether its recording has ended without it. */
    boolean isLost() {
        return operands == null && !hasValue();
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
        } else {
            Buffers.release(values);
        }
    }

    synchronized Node hold() {
        holders++;
        return this;
    }

    /** The last holder gives the memory back to the pool. */
    synchronized void release() {
        if (--holders == 0 && buffer != null) {
            Buffers.release(buffer);
            buffer = null;
        }
    }
}
