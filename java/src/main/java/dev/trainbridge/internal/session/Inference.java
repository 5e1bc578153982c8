package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Retirement;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.ndarray.NDList;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.function.Supplier;

/**
 * Runs a model's forward passes for its predictors, on any number of threads at once. The weights
 * are inputs like any others, so each device is sent them once, and again only when they change.
 */
public final class Inference implements Manager.Resource {
    private final Queue<Recording> parked = new ConcurrentLinkedQueue<>();

    /** Records a pass over the data, and computes its outputs. */
    public NDList run(Place place, NDList data, Supplier<NDList> forward) {
        Recording recording = Recording.predicting(place, parked);
        return recording.compute(
                () -> {
                    recording.markRows(data);
                    return forward.get();
                });
    }

    @Override
    public void close() {
        Retirement.retireAll(parked);
    }
}
