package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Payload;
import java.util.List;

/**
 * What a graph is fed.
 *
 * @param sources for each array, its handle in Python. Or it is the next of the payloads, and stays
 *     there under the negated number, unless that is 0
 */
public record Inputs(List<Number> scalars, long[] sources, List<Payload> payloads) {
    /** Tells whether none is in Python, or is to stay there. */
    public boolean areAllSent() {
        for (long source : sources) {
            if (source != 0) {
                return false;
            }
        }
        return true;
    }
}
