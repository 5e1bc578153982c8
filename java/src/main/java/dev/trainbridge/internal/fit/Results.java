package dev.trainbridge.internal.fit;

import java.util.Map;
import java.util.Optional;

/** The results of a run's epochs, from which a trainer's listeners can be set up again. */
public interface Results {
    int size();

    /** Adds the epoch that is ending, while its listeners hear of it. They may throw. */
    void add(Runnable listeners);

    /** Returns the last epoch's, such as validate_loss. One that it lacks is absent or NaN. */
    Map<String, Float> latest();

    /** Returns what a checkpoint must hold of them, and of the epoch that is under way. */
    Map<String, ?> position();

    /**
     * Takes up a checkpoint's. Returns why that cannot be done exactly, if so.
     *
     * @param unlike how many of the first epochs were of other data, or of another loss
     */
    Optional<String> restore(Map<?, ?> position, long unlike, Epoch underWay);

    /** What becomes of an epoch that was under way. */
    enum Epoch {
        BEGINS,
        GOES_ON,
        /** It goes on, but its earlier batches were scored in another way. */
        GOES_ON_UNLIKE
    }
}
