package dev.trainbridge.internal.fit;

import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.Session;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;

/**
 * A trainer of either face, with its data, as the loop drives it.
 *
 * @param <B> its batches
 * @param <X> what its data sets throw, besides IOException
 */
public interface Trainee<B, X extends Exception> {
    Session session();

    Plan plan();

    /** Begins a pass over the training data. */
    Iterator<B> batches() throws IOException, X;

    /** Seeds the generators of its library, other than ours. */
    default void seed(long seed) {}

    /** Returns how many of an epoch's rows are done with this batch, on all the ranks. */
    long rowsAfter(B batch, long before);

    void close(B batch);

    /** Makes one step of these batches, which may be none. Returns false once no rank has any. */
    boolean step(List<B> batches);

    /** Evaluates the validation data, if there is any. */
    void validate() throws IOException, X;

    /** Tells the listeners that there are results. */
    void endEpoch();

    /** Is told of the failure that ends the fit. */
    default void fail(RuntimeException failure) {}

    /** Returns the checksum of a batch. */
    long markOf(B batch);

    RunIdentity.Subject<X> subject();

    /** Returns where the trainer remembers its last fit that had a folder. */
    AtomicReference<LastFit> lastFit();

    void save(RemoteTrainer.Destination destination, Map<String, ?> position);

    /** Returns the position that was saved. */
    Map<?, ?> load(Path file);
}
