package dev.trainbridge.engine;

/** The check before a step failed. Weights, optimizer state and schedule are untouched. */
public final class GradientException extends IllegalStateException {
    private static final long serialVersionUID = 1L;

    public GradientException(String message, Throwable cause) {
        super(message, cause);
    }
}
