package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.ndarray.types.Shape;
import java.util.List;
import java.util.Map;

/** A block of either face, as far as a session needs it. */
public interface Network {
    /** One array of weights. Parameters that share one count once. */
    record Weight(String name, HostArray array, boolean isStatistic) {}

    /** Tells whether every weight has values. */
    boolean isInitialized();

    List<Weight> weights();

    /** Returns a number above 0 that is new whenever the weights may be other arrays. */
    long version();

    Shape[] inputShapes();

    /** Returns where its weights lie in the Python block that is sharded, or null if none is. */
    default Map<String, ?> sharding() {
        return null;
    }

    default RecurrentOrder recurrentOrder() {
        return RecurrentOrder.PYTORCH;
    }
}
