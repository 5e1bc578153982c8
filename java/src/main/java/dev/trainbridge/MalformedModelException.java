package dev.trainbridge;

/** Stored parameters are damaged, or are those of another network. */
public class MalformedModelException extends ModelException {
    private static final long serialVersionUID = 1L;

    public MalformedModelException(String message) {
        super(message);
    }

    public MalformedModelException(String message, Throwable cause) {
        super(message, cause);
    }
}
