package dev.trainbridge.internal.bridge;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.Json;
import java.io.Closeable;
import java.io.EOFException;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.channels.ClosedByInterruptException;
import java.util.Deque;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.Stream;

/**
 * The transport to a child process. Each call in progress has a connection of its own. Thread-safe.
 */
final class ToChild implements Transport {
    private static final int MOST_IDLE = 8;
    private static final int PATIENCE_SECONDS = 10;

    private final PythonProcess python;
    private final Deque<Connection> idle = new ConcurrentLinkedDeque<>();
    private final Set<Call> calls = ConcurrentHashMap.newKeySet();
    private final AtomicBoolean mayShareMemory = new AtomicBoolean(true);
    // A stuck child would outlive the JVM, and keep the other shutdown hooks waiting for it.
    private final Thread killIfStuck = new Thread(this::killIfStuck, "trainbridge-python-end");
    private volatile boolean answered;
    private volatile boolean broken;
    private volatile boolean silent; // Since a ping went unanswered.

    ToChild(List<String> command) {
        python = new PythonProcess(command);
        unlessEnding(() -> Runtime.getRuntime().addShutdownHook(killIfStuck));
        python.process().onExit().thenRun(this::ended);
    }

    @Override
    public Message call(Message request, long handle) {
        return carry(request, new Call(handle));
    }

    @Override
    public boolean isAlive() {
        return !broken && python.process().isAlive();
    }

    /** A close asks about several handles in turn, so only the first is given the full time. */
    @Override
    public boolean answers(long handle) {
        return answersWithin(silent ? 1 : PATIENCE_SECONDS, handle);
    }

    @Override
    public void cutOff(long handle) {
        calls.stream().filter(call -> call.handle == handle).forEach(Call::cutOff);
    }

    @Override
    public void abandon(long handle) {
        python.tell("abandon " + handle);
        closeIdle(); // Python connects for the next call only after it has read that.
    }

    @Override
    public void close() {
        broken = true;
        python.process().destroyForcibly();
    }

    private boolean answersWithin(int seconds, long handle) {
        if (!isAlive()) {
            return false;
        }
        String header = Json.write(Map.of("handle", handle, "arrays", List.of()));
        Call ping = new Call(0);
        CompletableFuture<?> deadline = new CompletableFuture<>();
        deadline.orTimeout(seconds, TimeUnit.SECONDS)
                .exceptionally(
                        late -> {
                            silent = true;
                            ping.cutOff();
                            return null;
                        });
        try {
            carry(new Message("ping", header, new ByteBuffer[0]), ping);
            return true;
        } catch (EngineException unansweredOrDead) {
            return false;
        } finally {
            deadline.complete(null);
        }
    }

    private Message carry(Message request, Call call) {
        calls.add(call);
        try {
            Connection connection = idle.pollFirst();
            connection = call.waitOn(connection == null ? connect(call) : connection);
            Message reply = connection.call(request, calls.size() == 1);
            answered = true;
            silent = false;
            if (idle.size() < MOST_IDLE && call.takeBack()) {
                idle.addFirst(connection);
            }
            return reply;
        } catch (ClosedByInterruptException e) {
            throw Bridge.interrupted(e);
        } catch (IOException e) {
            if (call.isCutOff() && isAlive()) {
                throw new UnansweredException(
                        "The trainer was closed while Python gave no answer.", e);
            }
            broken = true;
            String loss = " Its trainers are lost. Make a new one, and load a checkpoint.";
            throw new EngineException(python.obituary() + (answered ? loss : ""), e);
        } finally {
            calls.remove(call);
            call.cutOff();
        }
    }

    /** Listens only until Python has connected. */
    private Connection connect(Call call) throws IOException {
        // Asked first, since a JVM that has killed Python may halt before a folder is deleted.
        if (!isAlive()) {
            throw new EOFException("it had ended before this call");
        }
        try (Listener listener = call.waitOn(Listener.open())) {
            python.tell(listener.invitation());
            return new Connection(listener.accept(), mayShareMemory);
        }
    }

    private void killIfStuck() {
        if (!answersWithin(PATIENCE_SECONDS, 0)) {
            close();
        }
    }

    /** A process that Python has forked could keep a socket open, and a caller waiting. */
    private void ended() {
        calls.forEach(Call::cutOff);
        closeIdle();
        unlessEnding(() -> Runtime.getRuntime().removeShutdownHook(killIfStuck));
    }

    private void closeIdle() {
        Stream.generate(idle::pollFirst).takeWhile(Objects::nonNull).forEach(Connection::close);
    }

    private static void unlessEnding(Runnable changeOfHooks) {
        try {
            changeOfHooks.run();
        } catch (IllegalStateException alreadyEnding) {
            return;
        }
    }

    /** A call in progress, which another thread can end by closing what it waits on. */
    private static final class Call {
        private final long handle;
        private Closeable channel;
        private boolean isCutOff;

        Call(long handle) {
            this.handle = handle;
        }

        synchronized <T extends Closeable> T waitOn(T next) throws IOException {
            channel = next;
            if (isCutOff) {
                next.close();
            }
            return next;
        }

        /** Returns whether the channel is still open, for another call. */
        synchronized boolean takeBack() {
            channel = null;
            return !isCutOff;
        }

        synchronized boolean isCutOff() {
            return isCutOff;
        }

        synchronized void cutOff() {
            isCutOff = true;
            try {
                if (channel != null) {
                    channel.close();
                }
            } catch (IOException e) {
                throw new UncheckedIOException(e);
            }
        }
    }
}
