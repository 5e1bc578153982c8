package dev.trainbridge.internal.session;

import dev.trainbridge.engine.Engine;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;

/** A session's state on its way to files and back, or to another session. Thread-safe. */
public final class Storage {
    private static final String ORDER = "recurrent_order";

    private final Session session;
    private final Network network;
    private final Replicas replicas;

    Storage(Session session, Network network, Replicas replicas) {
        this.session = session;
        this.network = network;
        this.replicas = replicas;
    }

    /** Writes a checkpoint, with a loop's position in it, to a file or to a run's folder. */
    public void save(RemoteTrainer.Destination destination, Map<String, ?> position) {
        synchronized (session) {
            prepareTo("save");
            Map<String, Object> noted = new HashMap<>(position);
            noted.put("inputs", Stream.of(network.inputShapes()).map(Shape::getShape).toList());
            noted.put(ORDER, network.recurrentOrder().engine());
            replicas.remote().save(destination, noted);
        }
    }

    /** Reads a checkpoint, drops any pending step, and returns the loop's position. */
    public Map<?, ?> load(Path file, boolean weightsOnly) {
        synchronized (session) {
            session.requireWeights("load into");
            Recording.beforeChanging(variable -> variable.keeper() == session);
            replicas.sendEdits();
            session.catchUp();
            RemoteTrainer.Restored reply = replicas.remote().restore(file, weightsOnly);
            replicas.noteChange();
            session.endStep();
            session.count(reply.counts());
            rearrange(orderIn(reply.position()), network.recurrentOrder());
            return reply.position();
        }
    }

    /** Runs something that gives the devices other values for the weights. */
    public void change(Runnable onDevices) {
        synchronized (session) {
            Recording.beforeChanging(variable -> variable.keeper() == session);
            prepareTo("change");
            replicas.noteChange();
            onDevices.run();
        }
    }

    /** Returns the input shapes that a checkpoint notes, which may be none. */
    public Shape[] savedInputs(Path file) {
        session.requireOpen();
        return session.ranks().world().savedInputs(file);
    }

    /** Throws if loading a run's checkpoint would undo training that it does not hold. */
    public void requireNoRollback(Path file) {
        synchronized (session) {
            if (session.steps() > 0) {
                RecurrentOrder stored = orderIn(session.ranks().world().savedPosition(file));
                rearrange(network.recurrentOrder(), stored);
                try {
                    prepareTo("compare");
                    replicas.remote().requireNoRollback(file);
                } finally {
                    rearrange(stored, network.recurrentOrder());
                }
            }
        }
    }

    /** Writes a forward pass in inference mode as ONNX. */
    public void export(Path file, NDList example, UnaryOperator<NDList> forward) {
        synchronized (session) {
            prepareTo("export");
            Engine engine = Engine.getEngine(session.settings().engine());
            new Export(engine, forward, replicas.executor(), replicas.remote(), example)
                    .write(file);
        }
    }

    /** Copies the optimizer's state to the host, for each weight that has any. */
    public Map<HostArray, RemoteTrainer.Moments> moments() {
        synchronized (session) {
            Map<HostArray, RemoteTrainer.Moments> found = new IdentityHashMap<>();
            if (replicas.haveStarted() && session.isOpen()) {
                List<HostArray> arrays = replicas.weights().arrays();
                replicas.remote().moments().forEach((i, each) -> found.put(arrays.get(i), each));
            }
            return found;
        }
    }

    /** Gives the optimizer this state for these weights. */
    public void addMoments(Map<HostArray, RemoteTrainer.Moments> more) {
        synchronized (session) {
            session.requireWeights("give moments to");
            Map<Integer, RemoteTrainer.Moments> byIndex = new HashMap<>();
            more.forEach((array, each) -> byIndex.put(replicas.weights().indexOf(array), each));
            replicas.remote().addMoments(byIndex);
        }
    }

    /** Sees that the devices have the newest weights. The caller holds the session's lock. */
    public void prepareTo(String purpose) {
        session.requireWeights(purpose);
        replicas.sendEdits();
    }

    private static RecurrentOrder orderIn(Map<?, ?> position) {
        return RecurrentOrder.of((String) position.get(ORDER));
    }

    private void rearrange(RecurrentOrder from, RecurrentOrder to) {
        RecurrentStacks.rearrange(network, this, from, to);
    }
}
