package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.concurrent.atomic.AtomicLong;

/** An array whose values are in a direct buffer, which Python reads where it lies. */
public final class HostArray extends BaseArray implements Manager.Resource {
    private static final int MOST_SHOWN = 100;

    private volatile ByteBuffer buffer;
    private volatile Manager manager;
    private volatile Keeper keeper;
    private final AtomicLong edits = new AtomicLong();
    private final AtomicLong receipts = new AtomicLong();

    /** A running trainer, whose devices hold newer values of this array than the host does. */
    public interface Keeper {
        /** Brings the host's values up to date. */
        void refresh();

        /** Brings them up to date for the last time, because another keeper takes over. */
        void handOver();
    }

    private HostArray(Manager manager, Payload payload) {
        super(payload.shape(), payload.type());
        this.manager = manager;
        buffer = payload.buffer();
    }

    /** Takes over a pooled buffer. */
    public static HostArray adopt(NDManager manager, Payload payload) {
        HostArray array = new HostArray((Manager) manager, payload);
        array.manager.own(array);
        return array;
    }

    /** Makes an array with arbitrary contents. */
    public static HostArray allocate(NDManager manager, Shape shape, DataType type) {
        if (shape.size() < 0) {
            throw new IllegalArgumentException(
                    "An array cannot have the shape " + shape + ". Give every axis a size.");
        }
        return adopt(
                manager,
                new Payload(Buffers.acquire(shape.size() * type.getNumOfBytes()), shape, type));
    }

    /** Returns the array itself, for a use that needs its values. */
    public static HostArray of(NDArray array) {
        if (Trace.records(array)) {
            throw new IllegalStateException(
                    "The values of "
                            + ((BaseArray) array).describe()
                            + " cannot be read or set here. Blocks and losses are traced: they run"
                            + " once per input shape, on arrays that have shapes but no values. Use"
                            + " array operations in place of Java's arithmetic and branches.");
        }
        return (HostArray) array;
    }

    /** Returns a view of the current values. It is valid until the array closes. */
    public ByteBuffer bytes() {
        return Buffers.view(payload().buffer(), byteCount());
    }

    /** Returns the current values for a request. */
    public Payload payload() {
        Keeper current = keeper;
        if (current != null && buffer != null) {
            current.refresh();
        }
        ByteBuffer values = buffer;
        if (values == null) {
            throw new IllegalStateException(
                    describe()
                            + " is closed, or its manager or batch is. Attach it to a manager that"
                            + " lives long enough.");
        }
        return new Payload(values, getShape(), getDataType());
    }

    /** Copies in a keeper's newer values. */
    public void receive(Payload newer) {
        ByteBuffer values = buffer;
        if (values != null) {
            values.put(0, newer.buffer(), 0, byteCount());
            receipts.incrementAndGet();
        }
    }

    /** Overwrites the values, which a keeper then takes to its devices. */
    void write(ByteBuffer values) {
        bytes().put(values);
        edits.incrementAndGet();
    }

    /** Counts the writes by the user, and if asked the keepers' too. */
    public long changes(boolean keepersToo) {
        return edits.get() + (keepersToo ? receipts.get() : 0);
    }

    /** Ends the present keeper's charge, if there is one. */
    public void reclaim() {
        Keeper current = keeper;
        if (current != null) {
            current.handOver();
        }
    }

    public void setKeeper(Keeper keeper) {
        this.keeper = keeper;
    }

    @Override
    public NDManager getManager() {
        return manager;
    }

    @Override
    public void attach(NDManager newManager) {
        if (newManager != manager) {
            ((Manager) newManager).own(this);
            manager.disown(this);
            manager = (Manager) newManager;
        }
    }

    @Override
    public void detach() {
        attach(new Manager(manager.getEngine(), null));
    }

    @Override
    public boolean isReleased() {
        return buffer == null;
    }

    @Override
    public void close() {
        if (Trace.records(this)) {
            return; // A weight outlives whatever a block does with it.
        }
        ByteBuffer released;
        synchronized (this) {
            released = buffer;
            buffer = null;
        }
        if (released != null) {
            manager.disown(this);
            Buffers.release(released);
        }
    }

    @Override
    public String toString() {
        if (isReleased() || Trace.records(this) || size() > MOST_SHOWN) {
            return describe() + (isReleased() ? " (closed)" : "");
        }
        return describe() + "\n" + Arrays.toString(toArray());
    }

    private int byteCount() {
        return (int) (getShape().size() * getDataType().getNumOfBytes());
    }
}
