package dev.trainbridge.internal.array;

import java.util.concurrent.atomic.AtomicLong;

/** The divisor of a mean, which is known from any other number by its class. */
public final class Count extends AtomicLong {
    private static final long serialVersionUID = 1L;

    public Count(long elements) {
        super(elements);
    }
}
