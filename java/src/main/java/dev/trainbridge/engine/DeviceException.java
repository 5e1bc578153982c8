package dev.trainbridge.engine;

/** A device that was asked for cannot be had. Training never falls back to another. */
public final class DeviceException extends EngineException {
    private static final long serialVersionUID = 1L;

    public DeviceException(String message, Throwable cause) {
        super(message, cause);
    }
}
