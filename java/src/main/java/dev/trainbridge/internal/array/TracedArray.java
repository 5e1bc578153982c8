package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;

/** A node of a trace: it has a shape and a type, and no values. */
final class TracedArray extends BaseArray {
    private final Trace trace;
    private final int node;

    TracedArray(Trace trace, int node, Shape shape, DataType type) {
        super(shape, type);
        this.trace = trace;
        this.node = node;
    }

    int nodeIn(Trace expected) {
        if (trace != expected) {
            throw new IllegalStateException(
                    describe()
                            + " was made inside a block or a loss, and is being used after that"
                            + " call or on another thread. It has no values there. Return it from"
                            + " the block instead.");
        }
        return node;
    }

    @Override
    public NDManager getManager() {
        return trace.manager();
    }

    @Override
    public void attach(NDManager manager) {
        // It holds no memory, so no manager need know of it.
    }

    @Override
    public void detach() {
        // As for attach.
    }

    @Override
    public boolean isReleased() {
        return false;
    }

    @Override
    public void close() {
        // As for attach.
    }

    @Override
    public String toString() {
        return describe() + " (traced)";
    }
}
