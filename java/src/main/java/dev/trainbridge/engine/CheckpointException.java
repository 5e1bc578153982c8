package dev.trainbridge.engine;

/** Stored state cannot be read or written. The trainer, and any earlier file, are as they were. */
public final class CheckpointException extends EngineException {
    private static final long serialVersionUID = 1L;

    public CheckpointException(String message, Throwable cause) {
        super(message, cause);
    }
}
