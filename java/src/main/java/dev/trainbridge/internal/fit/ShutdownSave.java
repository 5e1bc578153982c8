package dev.trainbridge.internal.fit;

import dev.trainbridge.internal.session.Ranks;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.ReentrantLock;
import java.util.stream.Stream;

/**
 * Saves a run as the JVM ends, on Ctrl-C or SIGTERM. It waits for the step in progress, and then
 * keeps training from going on, so that the checkpoint is the last thing that happened. A further
 * signal ends the wait, as it does in Python.
 */
final class ShutdownSave implements AutoCloseable {
    private static final int POLL_MILLISECONDS = 200;
    // Programs such as timeout send one signal twice: to the process, and to its group.
    private static final int ECHO_MILLISECONDS = 1000;

    private final ReentrantLock betweenSteps = new ReentrantLock(true);
    private final Thread trainingThread = Thread.currentThread();
    private final Thread hook;
    private boolean closed;

    ShutdownSave(Runnable save, Ranks ranks) {
        // torchrun passes on a SIGTERM that a rank may have had already.
        String signals = ranks.size() > 1 ? "SIGINT handler" : "SIG(INT|TERM) handler";
        hook = new Thread(() -> saveUnlessSignalled(save, signals), "trainbridge-shutdown-save");
        Runtime.getRuntime().addShutdownHook(hook);
    }

    /** Runs something that a checkpoint must not see half done. */
    void undisturbed(Runnable change) {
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

    private void saveUnlessSignalled(Runnable save, String signals) {
        Thread saving = new Thread(() -> saveWhenIdle(save), "trainbridge-checkpoint");
        saving.start();
        try {
            saving.join(ECHO_MILLISECONDS);
            long atFirst = threadsNamed(signals);
            while (saving.isAlive() && threadsNamed(signals) == atFirst) {
                saving.join(POLL_MILLISECONDS);
            }
        } catch (InterruptedException e) {
            return;
        }
    }

    /** The JVM starts a thread for each signal, which then waits for the shutdown hooks. */
    private static long threadsNamed(String pattern) {
        return Thread.getAllStackTraces().keySet().stream()
                .filter(thread -> thread.getName().matches(pattern))
                .count();
    }

    private void saveWhenIdle(Runnable save) {
        try {
            while (!betweenSteps.tryLock(POLL_MILLISECONDS, TimeUnit.MILLISECONDS)) {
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
