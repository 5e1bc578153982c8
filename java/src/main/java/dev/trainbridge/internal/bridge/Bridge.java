package dev.trainbridge.internal.bridge;

import dev.trainbridge.engine.CheckpointException;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.DeviceException;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.engine.GradientException;
import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.internal.Json;
import dev.trainbridge.internal.install.PythonSettings;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.Stream;

/** Java's end of the one interface to Python. Thread-safe. */
public final class Bridge {
    private static final System.Logger LOG = System.getLogger("dev.trainbridge");
    // A handle's upper half says which Python it belongs to, since one may die and be replaced.
    private static final int HANDLE_BITS = 32;
    private static final List<Python> PYTHONS = new CopyOnWriteArrayList<>();
    private static final AtomicLong HANDLES = new AtomicLong();

    private static final List<String> TYPE_NAMES =
            Stream.of(DataType.values())
                    .map(type -> type == DataType.BOOLEAN ? "bool" : type.toString())
                    .toList();

    private Bridge() {}

    /** Connects, after Python has confirmed that it is of this jar's version. */
    public static synchronized void connect(Transport candidate) {
        call(candidate, "hello", Map.of("version", version()), List.of());
        Python python = new Python(candidate);
        PYTHONS.add(python);
        if (candidate instanceof ToChild) {
            python.watch();
        }
    }

    /** Sends a request without arrays. */
    public static Reply call(String operation, Map<String, ?> header) {
        return call(operation, header, List.of());
    }

    /** Sends a request, and throws Python's error, if any, as the exception of its kind. */
    public static Reply call(String operation, Map<String, ?> header, List<Payload> arrays) {
        Python python = holdFor(header);
        try {
            return call(python.transport, operation, header, arrays);
        } finally {
            python.release();
        }
    }

    /** Sends it to a Python that the caller holds. */
    public static Reply call(
            Python python, String operation, Map<String, ?> header, List<Payload> arrays) {
        requireNoInterrupt();
        return call(python.transport, operation, header, arrays);
    }

    /** Holds the Python that takes new work, which is started unless one still lives. */
    public static synchronized Python hold(String engine) {
        requireNoInterrupt();
        if (PYTHONS.isEmpty() || !PYTHONS.get(PYTHONS.size() - 1).holdIfAlive()) {
            Startup.connect(PythonSettings.ofThisProcess(), engine);
            PYTHONS.get(PYTHONS.size() - 1).hold();
        }
        return PYTHONS.get(PYTHONS.size() - 1);
    }

    /** Installs an extra with these modules, if that is allowed and the Python is the jar's own. */
    public static void offerExtra(String extra, String... modules) {
        if (PythonSettings.ofThisProcess().allowInstalling()) {
            Startup.addExtra(extra, call("environment", Map.of("modules", List.of(modules))));
        }
    }

    /** Returns the Python that a handle belongs to. */
    public static Python pythonOf(long handle) {
        return PYTHONS.get((int) (handle >> HANDLE_BITS));
    }

    /**
     * Sends a request that makes something, and adds its "handle" to the reply. If this call is
     * interrupted, Python frees whatever it makes.
     */
    public static Reply open(String operation, Map<String, ?> header, List<Payload> arrays) {
        Python python = holdFor(header);
        long handle = ((long) PYTHONS.indexOf(python) << HANDLE_BITS) + HANDLES.incrementAndGet();
        Map<String, Object> request = new HashMap<>(header);
        request.put("new_handle", handle);
        try {
            Reply reply = call(python.transport, operation, request, arrays);
            Map<Object, Object> answer = new HashMap<>(reply.header());
            answer.put("handle", handle);
            return new Reply(answer, reply.arrays());
        } catch (UnansweredException e) {
            python.transport.abandon(handle);
            throw e;
        } finally {
            python.release();
        }
    }

    /** Frees what a handle holds: now, or else whenever Python can. Not for a trainer's. */
    public static void release(long handle) {
        if (!finish(handle, () -> call("release", Map.of("handle", handle)))) {
            abandon(handle);
        }
    }

    /**
     * Makes a handle's last calls, even on an interrupted thread. Returns false if Python is dead
     * or stuck, or if a further interrupt has cut them short.
     */
    public static boolean finish(long handle, Runnable calls) {
        return finish(pythonOf(handle), handle, calls);
    }

    /** Does the same for calls that are about no handle. */
    public static boolean finish(Python python, Runnable calls) {
        return finish(python, 0, calls);
    }

    private static boolean finish(Python python, long handle, Runnable calls) {
        boolean interrupted = Thread.interrupted();
        try {
            boolean answers = python.transport.answers(handle);
            if (answers) {
                calls.run();
            }
            return answers;
        } catch (UnansweredException e) {
            return false;
        } finally {
            if (interrupted) {
                Thread.currentThread().interrupt();
            }
        }
    }

    /** Tells whether the Python of a handle is still there. */
    public static boolean isAlive(long handle) {
        return pythonOf(handle).isAlive();
    }

    /** Makes other threads' calls that wait on a handle throw. */
    public static void cutOff(long handle) {
        pythonOf(handle).transport.cutOff(handle);
    }

    /** Has Python free what a handle holds, and does not wait for that. */
    public static void abandon(long handle) {
        pythonOf(handle).transport.abandon(handle);
    }

    /** Tells whether the other ranks of a job have heard of a failure already. */
    public static boolean isKnownToAll(RuntimeException failure) {
        return failure.getCause() instanceof PythonError error && error.knownToAll;
    }

    /** Tells whether Python may have carried out, or may yet carry out, a call that has thrown. */
    public static boolean wasUnanswered(RuntimeException failure) {
        return failure instanceof UnansweredException;
    }

    static EngineException interrupted(Throwable cause) {
        return new UnansweredException("The thread was interrupted.", cause);
    }

    private static Python holdFor(Map<String, ?> header) {
        if (header.get("handle") instanceof Long handle) {
            requireNoInterrupt();
            pythonOf(handle).hold();
            return pythonOf(handle);
        }
        return hold((String) header.get("engine"));
    }

    private static void requireNoInterrupt() {
        if (Thread.currentThread().isInterrupted()) {
            throw interrupted(null);
        }
    }

    private static Reply call(
            Transport through, String operation, Map<String, ?> header, List<Payload> arrays) {
        Map<String, Object> request = new HashMap<>(header);
        List<Object> layouts = new ArrayList<>();
        ByteBuffer[] buffers = new ByteBuffer[arrays.size()];
        for (int i = 0; i < buffers.length; i++) {
            Payload array = arrays.get(i);
            layouts.add(List.of(typeName(array.type()), array.shape().getShape()));
            int bytes = (int) (array.shape().size() * array.type().getNumOfBytes());
            buffers[i] = Buffers.view(array.buffer(), bytes);
        }
        request.put("arrays", layouts);
        long handle = header.get("handle") instanceof Long given ? given : 0;
        Message reply = through.call(new Message(operation, Json.write(request), buffers), handle);
        Map<?, ?> answer = (Map<?, ?>) Json.read(reply.header());
        if (answer.get("warnings") instanceof List<?> warnings) {
            warnings.forEach(warning -> LOG.log(System.Logger.Level.WARNING, warning));
        }
        if (reply.operation().equals("error")) {
            throw exceptionFor(answer);
        }
        List<Payload> results = new ArrayList<>();
        for (Object layout : (List<?>) answer.get("arrays")) {
            List<?> parts = (List<?>) layout;
            results.add(
                    new Payload(
                            reply.buffers()[results.size()],
                            shapeOf(parts.get(1)),
                            typeOf(parts.get(0))));
        }
        return new Reply(answer, results);
    }

    /** Returns NumPy's name for a type. */
    public static String typeName(DataType type) {
        return TYPE_NAMES.get(type.ordinal());
    }

    /** Reads NumPy's name for a type. */
    public static DataType typeOf(Object name) {
        return name.equals("bool")
                ? DataType.BOOLEAN
                : DataType.valueOf(name.toString().toUpperCase(Locale.ROOT));
    }

    /** Reads a shape from a JSON list. */
    public static Shape shapeOf(Object sizes) {
        return new Shape(((List<?>) sizes).stream().mapToLong(size -> (Long) size).toArray());
    }

    private static RuntimeException exceptionFor(Map<?, ?> error) {
        String message = (String) error.get("message");
        Throwable cause =
                new PythonError(
                        (String) error.get("traceback"), (Boolean) error.get("known_to_all"));
        return switch ((String) error.get("kind")) {
            case "CheckpointError" -> new CheckpointException(message, cause);
            case "DataError" -> new DataException(message, cause);
            case "DeviceError" -> new DeviceException(message, cause);
            case "GradientError" -> new GradientException(message, cause);
            case "WorkerError" -> new WorkerException(message, cause);
            default -> new EngineException(message, cause);
        };
    }

    public static String version() {
        try (InputStream stamp = Bridge.class.getResourceAsStream("version.txt")) {
            return stamp == null
                    ? "unknown"
                    : new String(stamp.readAllBytes(), StandardCharsets.UTF_8).strip();
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    /** Shows Python's traceback under "Caused by". */
    private static final class PythonError extends Exception {
        private static final long serialVersionUID = 1L;

        private final boolean knownToAll;

        PythonError(String traceback, boolean knownToAll) {
            super(traceback, null, false, false);
            this.knownToAll = knownToAll;
        }
    }
}
