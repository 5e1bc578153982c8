package dev.trainbridge.engine;

/** A device failed. The pending step is dropped whole, and the trainer stays usable. */
public final class WorkerException extends EngineException {
    private static final long serialVersionUID = 1L;

    public WorkerException(String message, Throwable cause) {
        super(message, cause);
    }
}
