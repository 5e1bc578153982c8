package dev.trainbridge.engine;

/**
 * An engine cannot be had, or has failed. Where Python raised it, the cause holds the traceback.
 */
public class EngineException extends RuntimeException {
    private static final long serialVersionUID = 1L;

    public EngineException(String message) {
        super(message);
    }

    public EngineException(String message, Throwable cause) {
        super(message, cause);
    }
}
