package dev.trainbridge.training.dataset;

import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.function.IntFunction;

/** Makes each item on another thread while the caller uses the one before. */
final class Prefetcher<T> implements Iterator<T> {
    // Daemons, because a loop that is left early has no way to tell its iterator.
    private static final ExecutorService THREADS =
            Executors.newCachedThreadPool(
                    task -> {
                        Thread thread = new Thread(task, "trainbridge-prefetch");
                        thread.setDaemon(true);
                        return thread;
                    });

    private final int count;
    private final IntFunction<T> itemAt;
    private int position;
    private Future<T> upcoming;

    Prefetcher(int count, IntFunction<T> itemAt) {
        this.count = count;
        this.itemAt = itemAt;
    }

    @Override
    public boolean hasNext() {
        return position < count;
    }

    @Override
    public T next() {
        if (!hasNext()) {
            throw new NoSuchElementException();
        }
        Future<T> awaited = upcoming;
        upcoming = null;
        int number = position++;
        T item = awaited == null ? itemAt.apply(number) : await(awaited);
        if (hasNext()) {
            upcoming = THREADS.submit(() -> itemAt.apply(number + 1));
        }
        return item;
    }

    private static <T> T await(Future<T> future) {
        try {
            return future.get();
        } catch (ExecutionException e) {
            if (e.getCause() instanceof Error error) {
                throw error;
            }
            throw (RuntimeException) e.getCause();
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            throw new IllegalStateException("Interrupted while waiting for the next batch.", e);
        }
    }
}
