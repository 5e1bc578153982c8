package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import java.nio.ByteBuffer;

/** Holds the node that has an array's present values. Thread-safe. */
final class Slot {
    private final long maker = Thread.currentThread().getId();
    private volatile Node node; // Null if it is empty.
    private volatile boolean isSeenByOtherThreads;
    private volatile boolean isEditedInParts;

    Slot(Node node) {
        this.node = node == null ? null : node.hold();
    }

    /** Returns the node, or null. */
    Node get() {
        if (!isSeenByOtherThreads && Thread.currentThread().getId() != maker) {
            isSeenByOtherThreads = true;
        }
        return node;
    }

    /** Returns the node, which the caller must release, or null. */
    synchronized Node hold() {
        return node == null ? null : node.hold();
    }

    /** Notes that a thread may be reading some elements while another replaces the node. */
    void expectEditsOfParts() {
        isEditedInParts = true;
    }

    /** Takes another node, unless it is empty, and tells whether it did. */
    boolean replace(Node fresh) {
        Node old;
        synchronized (this) {
            old = node;
            if (old == null) {
                return false;
            }
            node = fresh.hold();
        }
        // Memory that another thread may be reading is left to the garbage collector.
        if (!isEditedInParts || !isSeenByOtherThreads) {
            old.release();
        }
        return true;
    }

    /** Copies values in: over the present ones if that is allowed, and nothing else holds them. */
    synchronized void overwrite(ByteBuffer values, boolean mayReuse) {
        if (node == null) {
            return;
        }
        int bytes = (int) node.bytes();
        if (mayReuse && node.holders() == 1 && node.isOnHost()) {
            node.freeResidents();
            Buffers.view(node.payload().buffer(), bytes).put(values);
        } else {
            ByteBuffer buffer = Buffers.acquire(bytes);
            Buffers.view(buffer, bytes).put(values);
            replace(Node.of(new Payload(buffer, node.shape, node.type)));
        }
    }

    void empty() {
        Node old;
        synchronized (this) {
            old = node;
            node = null;
        }
        if (old != null) {
            old.release();
        }
    }
}
