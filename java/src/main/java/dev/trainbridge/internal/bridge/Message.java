package dev.trainbridge.internal.bridge;

import java.nio.ByteBuffer;

/**
 * All that crosses the bridge, in either direction.
 *
 * @param operation what is asked for; in a reply, "error", "ok", or "quick" for a success that took
 *     one core for a moment
 * @param header a JSON object, whose "arrays" gives each buffer's type and shape
 * @param buffers direct buffers in native byte order, which may be longer than their arrays
 */
public record Message(String operation, String header, ByteBuffer[] buffers) {}
