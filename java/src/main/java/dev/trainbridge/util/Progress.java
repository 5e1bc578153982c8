package dev.trainbridge.util;

/** Hears how far a long task has come. */
public interface Progress {
    default void reset(String message, long max) {
        reset(message, max, null);
    }

    void reset(String message, long max, String trailingMessage);

    void start(long initialProgress);

    void end();

    void increment(long increment);

    default void update(long progress) {
        update(progress, null);
    }

    void update(long progress, String message);
}
