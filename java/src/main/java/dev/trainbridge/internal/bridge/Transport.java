package dev.trainbridge.internal.bridge;

/**
 * Carries a request to Python. It keeps no buffer after it returns, and never throws Python's
 * errors.
 */
public interface Transport {
    /** Returns the reply, whose buffers come from {@link Buffers} and now belong to the caller. */
    Message call(Message request);

    /** Tells whether Python is still there. */
    default boolean isAlive() {
        return true;
    }
}
