package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Retirement;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.remote.RemoteTrainer;
import java.lang.ref.Cleaner;
import java.util.stream.LongStream;

/** Ends a session, whatever has become of its Python: it may be dead, stuck or only slow. */
final class Ending {
    private static final Cleaner CLEANER = Cleaner.create();

    private final Session session;
    private final Replicas replicas;
    private final Manager owner;
    private volatile String reason;
    private boolean hasEnded;
    private Cleaner.Cleanable leftBehind;

    /** Weights that could not be brought home are given up when the owner closes. */
    Ending(Session session, Replicas replicas, Manager owner) {
        this.session = session;
        this.replicas = replicas;
        this.owner = owner;
    }

    boolean hasBegun() {
        return reason != null;
    }

    void requireOpen() {
        if (reason != null) {
            throw new IllegalStateException("This trainer cannot be used. " + reason);
        }
    }

    /** Makes calls even on an interrupted thread. Returns false if Python is dead or stuck. */
    boolean finish(Runnable calls) {
        return Bridge.finish(handle(), calls);
    }

    void end(String why) {
        if (reason != null) {
            return;
        }
        // Asked without the session's lock, which a thread in a stuck call holds.
        boolean answers = finish(() -> {});
        if (!answers) {
            reason = why;
            Bridge.cutOff(handle());
        }
        synchronized (session) {
            if (!hasEnded) {
                hasEnded = true;
                close(why, answers);
            }
        }
    }

    /** Is told that the host has the newest weights, so that Python need keep none. */
    void noteRefreshed() {
        if (leftBehind != null) {
            replicas.weights().setKeeper(null);
            leftBehind.clean();
        }
    }

    private void close(String why, boolean answers) {
        boolean closed = false;
        try {
            closed = answers && (!replicas.haveStarted() || finish(this::bringHome));
        } finally {
            reason = why;
            if (replicas.haveStarted()) {
                // If Python took newer weights with it, reading the old ones must go on failing.
                if (!replicas.hostIsStale()) {
                    replicas.weights().setKeeper(null);
                }
                session.endStep();
            }
            if (closed) {
                session.ranks().world().close();
            } else if (Bridge.isAlive(handle())) {
                leaveBehind();
            }
        }
    }

    private void bringHome() {
        Recording.beforeChanging(variable -> variable.keeper() == session);
        Retirement.retireAll(replicas.executor().parked());
        session.catchUp();
        replicas.close();
    }

    /** Python keeps newer weights for as long as they can be read. */
    private void leaveBehind() {
        long[] handles =
                LongStream.of(handle(), session.ranks().world().handle()).distinct().toArray();
        leftBehind =
                CLEANER.register(session, () -> LongStream.of(handles).forEach(Bridge::abandon));
        if (replicas.hostIsStale() && owner.isOpen()) {
            owner.own(leftBehind::clean);
        } else {
            leftBehind.clean();
        }
    }

    private long handle() {
        RemoteTrainer remote = replicas.remote();
        return remote == null ? session.ranks().world().handle() : remote.handle();
    }
}
