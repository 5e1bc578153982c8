package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.remote.RemoteArrays;
import java.lang.ref.Cleaner;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;

/** A copy of a node's values that stays in Python, on one device. Thread-safe. */
final class Resident {
    private static final Cleaner CLEANER = Cleaner.create();
    private static final AtomicLong HANDLES = new AtomicLong();
    private static final AtomicLong LIVE_BYTES = new AtomicLong();
    private static final AtomicLong NEW_BYTES = new AtomicLong(); // Since the last collection.
    private static final AtomicLong COLLECTED_BYTES = new AtomicLong();
    private static volatile long patienceBytes = 128 << 20;

    final Python python;
    final Place place;
    final long handle;

    private final long bytes;
    private final AtomicBoolean holdsPython;
    private final Cleaner.Cleanable cleanable;
    private volatile boolean isFreed;

    /** The caller holds the Python. The copy goes with the node, unless it is freed earlier. */
    Resident(Node node, Python python, Place place, long handle) {
        this.python = python;
        this.place = place;
        this.handle = handle;
        bytes = (long) node.bytes();
        holdsPython = new AtomicBoolean(!node.isOnHost());
        if (holdsPython.get()) {
            python.hold();
        }
        LIVE_BYTES.addAndGet(bytes);
        NEW_BYTES.addAndGet(bytes);
        cleanable = CLEANER.register(node, this::forget);
    }

    static long newHandle() {
        return HANDLES.incrementAndGet();
    }

    /** Returns the first of so many handles in a row. */
    static long newHandles(int count) {
        return HANDLES.getAndAdd(count) + 1;
    }

    static long liveBytes() {
        return LIVE_BYTES.get();
    }

    /**
     * Arrays that nobody closes weigh almost nothing on Java's heap, so the collector has to be
     * asked. It is asked ever more rarely while it finds none.
     */
    static void collectIfDue() {
        long patience = patienceBytes;
        if (LIVE_BYTES.get() > patience && NEW_BYTES.get() > patience) {
            NEW_BYTES.set(0);
            patienceBytes = COLLECTED_BYTES.getAndSet(0) < patience / 4 ? 2 * patience : patience;
            System.gc();
        }
    }

    /** Notes that the host has the values too, so that Python may end. */
    void releasePython() {
        if (holdsPython.compareAndSet(true, false)) {
            python.release();
        }
    }

    void free() {
        isFreed = true;
        cleanable.clean();
    }

    private void forget() {
        LIVE_BYTES.addAndGet(-bytes);
        if (!isFreed) {
            COLLECTED_BYTES.addAndGet(bytes);
        }
        RemoteArrays.forget(python, handle);
        releasePython();
    }
}
