package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.WeakHashMap;

/**
 * The part of a variable's gradient that no trainer has. A trainer's devices keep theirs until
 * someone looks.
 */
public final class Gradient {
    // For zeroGradients, which DJL applies to every array there is.
    private static final Set<Gradient> ALL =
            Collections.synchronizedSet(Collections.newSetFromMap(new WeakHashMap<>()));

    private final HostArray variable;
    private HostArray values;
    private boolean pending;
    private boolean used;
    private boolean reached;
    private List<Node.Origin> companions = List.of();

    Gradient(HostArray variable) {
        this.variable = variable;
        ALL.add(this);
    }

    /** Forgets every gradient. */
    public static void clearAll() {
        List<Gradient> all;
        synchronized (ALL) {
            all = new ArrayList<>(ALL);
        }
        all.stream()
                .map(gradient -> gradient.variable.keeper())
                .filter(Objects::nonNull)
                .distinct()
                .forEach(Keeper::bringGradients);
        all.forEach(Gradient::clear);
    }

    /** Adds a backward pass's result, and takes over its buffer. */
    public void add(Payload more) {
        add(Node.of(more));
    }

    /** Adds a result that no array has yet. */
    void add(Node more) {
        HostArray fresh = new HostArray(ownManager(), more);
        clearIfUsed();
        if (pending) {
            Values.addTo(fresh, values);
        }
        clear();
        values = fresh;
        pending = true;
    }

    /** Returns what a backward pass or an edit has left here, or null. */
    public NDArray pending() {
        return pending ? values : null;
    }

    /**
     * Forgets a gradient by which the variable has been updated by hand, or that was only left on
     * the way to others which have been updated since, as between a generator and its judge.
     */
    public void clearIfUsed() {
        if (used || companions.stream().anyMatch(Node.Origin::hasMoved)) {
            clear();
        }
    }

    public void clear() {
        if (values != null) {
            values.close();
        }
        values = null;
        pending = false;
        used = false;
        reached = false;
        companions = List.of();
    }

    /** Tells whether it is zero for want of any backward pass or edit, here or on the devices. */
    public boolean isAbsent() {
        return !pending && !reached;
    }

    /** Makes an absent gradient one of zeros, which an optimizer does not pass over. */
    public void addZeros() {
        if (values == null) {
            values = HostArray.of(ownManager().zeros(variable.getShape(), variable.getDataType()));
        }
        pending = true;
    }

    void noteCompanions(List<Node.Origin> ofOnePass) {
        companions = ofOnePass;
    }

    void noteReached() {
        reached = true;
    }

    /** The variable has been updated by hand, so the next backward pass starts afresh. */
    void noteUsed() {
        used = pending;
    }

    void edit(HostArray edited) {
        array().assign(edited);
        pending = true;
    }

    /** Returns all of the gradient, which is zero before any backward pass. */
    HostArray array() {
        Keeper keeper = variable.keeper();
        if (keeper != null) {
            keeper.completeGradients();
        }
        if (values == null) {
            values = HostArray.of(ownManager().zeros(variable.getShape(), variable.getDataType()));
        }
        return values;
    }

    private NDManager ownManager() {
        return new Manager(variable.getManager().getEngine(), null);
    }
}
