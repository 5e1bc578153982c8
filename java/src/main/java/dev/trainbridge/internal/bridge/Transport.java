package dev.trainbridge.internal.bridge;

/**
 * Carries a request to Python. It keeps no buffer after it returns, and never throws Python's
 * errors. The defaults are for a transport whose calls cannot be left before they end.
 */
public interface Transport {
    /**
     * Returns the reply, whose buffers come from {@link Buffers} and now belong to the caller.
     *
     * @param handle what the request is about, or 0
     */
    Message call(Message request, long handle);

    /** Tells whether Python is still there. */
    default boolean isAlive() {
        return true;
    }

    /** Tells whether Python soon has time for a call on a handle, or for 0 for any call. */
    default boolean answers(long handle) {
        return true;
    }

    /** Makes the calls that wait on a handle throw. */
    default void cutOff(long handle) {}

    /** Has Python free what a handle holds or is about to hold, and does not wait for that. */
    default void abandon(long handle) {}

    /** Ends Python, if it is a child. */
    default void close() {}
}
