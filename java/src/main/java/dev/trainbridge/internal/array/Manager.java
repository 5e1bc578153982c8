package dev.trainbridge.internal.array;

import dev.trainbridge.engine.Engine;
import dev.trainbridge.internal.bridge.Python;
import dev.trainbridge.internal.remote.RemoteArrays;
import dev.trainbridge.ndarray.NDManager;
import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.WeakHashMap;

/** The tree of owners behind {@link NDManager}. */
public final class Manager implements NDManager {
    private final Engine engine;
    private final Manager parent;
    private final Set<Resource> resources = new LinkedHashSet<>();
    // Weakly, so that a loop without sub-managers does not gather its arrays for ever.
    private final Set<HostArray> arrays = Collections.newSetFromMap(new WeakHashMap<>());
    private final Resource asChild = this::close;
    private volatile boolean open = true;
    private boolean isOfAModel;

    /** Something that closes with its manager. */
    public interface Resource {
        void close();
    }

    /** Makes a root manager if the parent is null. */
    public Manager(Engine engine, Manager parent) {
        this.engine = engine;
        this.parent = parent;
    }

    @Override
    public Manager newSubManager() {
        Manager child = new Manager(engine, this);
        own(child.asChild);
        return child;
    }

    /** Closes the resource when this manager closes. */
    public synchronized void own(Resource resource) {
        requireOpen();
        resources.add(resource);
    }

    /**
     * Makes it a model's. Python is then kept until it closes, and has freed its arrays by then.
     */
    public synchronized void serveAModel() {
        requireOpen();
        isOfAModel = true;
        Python.modelOpened();
    }

    synchronized void own(HostArray array) {
        requireOpen();
        arrays.add(array);
    }

    synchronized void disown(HostArray array) {
        arrays.remove(array);
    }

    private void requireOpen() {
        if (!open) {
            throw new IllegalStateException(
                    "This NDManager is closed, or the model, trainer or batch that it belongs to"
                            + " is. Use one that is still open.");
        }
    }

    /** Undoes {@link #own}. */
    public synchronized void disown(Resource resource) {
        resources.remove(resource);
    }

    @Override
    public NDManager getParentManager() {
        return parent;
    }

    @Override
    public Engine getEngine() {
        return engine;
    }

    @Override
    public boolean isOpen() {
        return open;
    }

    @Override
    public void close() {
        List<Resource> owned;
        List<HostArray> held;
        boolean endsAModel;
        synchronized (this) {
            endsAModel = open && isOfAModel;
            open = false;
            owned = new ArrayList<>(resources);
            resources.clear();
            held = new ArrayList<>(arrays);
        }
        // Arrays last, so that a trainer goes before the weights that it writes back to.
        Collections.reverse(owned);
        try {
            owned.forEach(Resource::close);
            held.forEach(HostArray::close);
        } finally {
            if (endsAModel) {
                Python.modelClosed();
                Retirement.retireOwn();
                RemoteArrays.sweep();
            }
        }
        if (parent != null) {
            parent.disown(asChild);
        }
    }
}
