package dev.trainbridge.internal.bridge;

import java.net.URL;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;

/**
 * One Python that the bridge has connected to, and what still needs it. A child is ended once the
 * last model has closed and nothing else is held there, or once the application is unloaded.
 * Thread-safe.
 */
public final class Python {
    // About what a new child takes to start, so that a program between two models keeps its own.
    private static final long LINGER_NANOSECONDS = TimeUnit.SECONDS.toNanos(3);
    private static final int LOOK_MILLISECONDS = 250;
    private static final AtomicInteger OPEN_MODELS = new AtomicInteger();
    private static final AtomicLong CLOSED_MODELS = new AtomicLong();

    final Transport transport;

    private final long closedBefore = CLOSED_MODELS.get();
    private int holders;
    private long holds;
    private volatile boolean hasEnded;

    Python(Transport transport) {
        this.transport = transport;
    }

    public static void modelOpened() {
        OPEN_MODELS.incrementAndGet();
    }

    public static void modelClosed() {
        CLOSED_MODELS.incrementAndGet();
        OPEN_MODELS.decrementAndGet();
    }

    public boolean isAlive() {
        return !hasEnded && transport.isAlive();
    }

    /** Keeps it from being ended for want of work, until {@link #release}. */
    public synchronized void hold() {
        holders++;
        holds++;
    }

    public synchronized void release() {
        holders--;
    }

    /** Holds it, unless it is gone. */
    synchronized boolean holdIfAlive() {
        boolean isAlive = isAlive();
        if (isAlive) {
            hold();
        }
        return isAlive;
    }

    /** Starts the thread that ends a child. It must load no class, since by then it may not. */
    void watch() {
        URL stamp = Bridge.class.getResource("version.txt");
        // A folder of classes may be built anew under a running program.
        boolean canBeUnloaded =
                stamp != null
                        && !stamp.getProtocol().equals("file")
                        && Bridge.class.getClassLoader() != ClassLoader.getSystemClassLoader();
        Thread thread =
                new Thread(() -> endWhenUnneeded(canBeUnloaded), "trainbridge-python-watch");
        thread.setDaemon(true);
        thread.start();
    }

    private void endWhenUnneeded(boolean canBeUnloaded) {
        long seen = -1;
        long since = 0;
        while (isAlive()) {
            LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(LOOK_MILLISECONDS));
            boolean isUnloaded = canBeUnloaded && isUnloaded();
            synchronized (this) {
                boolean isNeeded =
                        holders > 0 || OPEN_MODELS.get() > 0 || CLOSED_MODELS.get() == closedBefore;
                since = isNeeded || holds != seen ? System.nanoTime() : since;
                seen = holds;
                hasEnded = isUnloaded || System.nanoTime() - since > LINGER_NANOSECONDS;
            }
        }
        if (hasEnded) {
            transport.close();
        }
    }

    /** A class loader that has been closed finds nothing any more, or throws. */
    private static boolean isUnloaded() {
        try {
            return Bridge.class.getResource("version.txt") == null;
        } catch (IllegalStateException stopped) {
            return true;
        }
    }
}
