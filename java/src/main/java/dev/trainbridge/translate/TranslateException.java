package dev.trainbridge.translate;

/** Data could not be turned into arrays, or back. */
public class TranslateException extends Exception {
    private static final long serialVersionUID = 1L;

    public TranslateException(String message) {
        super(message);
    }

    public TranslateException(String message, Throwable cause) {
        super(message, cause);
    }

    public TranslateException(Throwable cause) {
        super(cause);
    }
}
