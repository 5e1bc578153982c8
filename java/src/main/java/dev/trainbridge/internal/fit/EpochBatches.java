package dev.trainbridge.internal.fit;

import java.util.Iterator;
import java.util.function.ToLongFunction;

/** An epoch's batches, whose first is read at once, for its checksum. */
final class EpochBatches<B> implements Iterator<B> {
    private final Iterator<B> rest;
    private final long mark;
    private B first;

    EpochBatches(Iterator<B> batches, ToLongFunction<B> checksum) {
        rest = batches;
        first = batches.hasNext() ? batches.next() : null;
        mark = first == null ? 0 : checksum.applyAsLong(first);
    }

    long markOfFirst() {
        return mark;
    }

    @Override
    public boolean hasNext() {
        return first != null || rest.hasNext();
    }

    @Override
    public B next() {
        B next = first == null ? rest.next() : first;
        first = null;
        return next;
    }
}
