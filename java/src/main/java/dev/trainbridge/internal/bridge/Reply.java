package dev.trainbridge.internal.bridge;

import java.util.List;
import java.util.Map;

/** Python's answer. The arrays' buffers belong to the receiver. */
public record Reply(Map<?, ?> header, List<Payload> arrays) {
    /** Returns a whole number from the header. */
    public long number(String key) {
        return ((Number) header.get(key)).longValue();
    }

    /** Returns a list from the header, or an empty one if it is absent. */
    public List<?> list(String key) {
        return header.get(key) instanceof List<?> list ? list : List.of();
    }
}
