package dev.trainbridge.internal.training;

import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.ReentrantLock;
import java.util.stream.Stream;

/**
 * Saves a run as the JVM ends, on Ctrl-C or SIGTERM. It waits for the step in progress, and then
 * keeps training from going on, so that the checkpoint is the last thing that happened.
 */
public final class ShutdownSave implements AutoCloseable {
    private final ReentrantLock betweenSteps = new ReentrantLock(true);
    private final Thread trainingThread = Thread.currentThread();
    private final Thread hook;
    private boolean closed;

    public ShutdownSave(Runnable save) {
        hook = new Thread(() -> saveWhenIdle(save), "trainbridge-checkpoint");
        Runtime.getRuntime().addShutdownHook(hook);
    }

    /** Runs something that a checkpoint must not see half done. */
    public void undisturbed(Runnable change) {
        betweenSteps.lock();
        try {
            change.run();
        } finally {
            betweenSteps.unlock();
        }
    }

    @Override
    public void close() {
        undisturbed(() -> closed = true);
        try {
            Runtime.getRuntime().removeShutdownHook(hook);
        } catch (IllegalStateException alreadyEnding) {
            return;
        }
    }

    private void saveWhenIdle(Runnable save) {
        try {
            while (!betweenSteps.tryLock(200, TimeUnit.MILLISECONDS)) {
                // A listener that calls System.exit waits for this hook, in the middle of a step.
                if (Stream.of(trainingThread.getStackTrace())
                        .anyMatch(frame -> frame.getClassName().equals("java.lang.Shutdown"))) {
                    return;
                }
            }
        } catch (InterruptedException e) {
            return;
        }
        if (!closed) {
            save.run();
        }
    }
}
