package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import java.util.List;
import java.util.Set;

/** A running trainer, whose devices hold newer values than the host. It is its own lock. */
public interface Keeper {
    Executor executor();

    int steps();

    /** Returns the weights that it keeps. */
    List<HostArray> arrays();

    /** Returns a number that grows whenever the devices' values change. */
    long revision();

    /** Tells whether its BatchNorms take their statistics from the whole batch. */
    boolean synchronises();

    /** Brings the host's values up to date. */
    void refresh();

    /** Brings them up to date for the last time, because another keeper takes over. */
    void handOver();

    /** Moves the pending gradients from the devices to the arrays. */
    void bringGradients();

    /** Does the same, and adds up over the ranks what another trainer has left in the arrays. */
    void completeGradients();

    /**
     * Throws if it cannot give one device's gradients for the target of a loop by hand.
     *
     * @return by how much this rank's gradients count, or null if its rows are to decide
     */
    Double weighExactly(NDArray target);

    /** Is told that a backward pass, which also reaches these others, is about to run. */
    void expectGradients(Set<Keeper> others);
}
