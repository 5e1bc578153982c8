package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;

/**
 * Makes an array share its elements with the one that it was taken from, as a view does on DJL's
 * PyTorch engine. Values never change here. So an edit of a view gives the original new values at
 * once, and a view whose original has changed selects its own again when it is next used.
 */
public final class View {
    private static final Object NOTHING = new Object();

    private final HostArray array;
    private final Selection selection;
    private final long madeIn = Recording.currentNumber();
    private volatile Original original;
    private volatile Object seen; // The original's stamp. It is set under this object's lock.

    /** Which of the original's elements a view has. */
    public interface Selection {
        NDArray select(NDArray original);

        /** Returns a copy of the original, with these values for the selected elements. */
        NDArray putBack(NDArray original, NDArray values);

        /** Does the same for values that were selected, even if several of them are one element. */
        NDArray restore(NDArray original, NDArray values);
    }

    /** An array as it was before a selection, during which another thread may edit it. */
    public static final class Source {
        private final HostArray array;
        private final View outer; // Null unless the array is a view of one that is still there.
        private final Original outerOriginal;
        private final Object seen;

        public Source(HostArray array) {
            this.array = array;
            array.sharing.catchUp();
            View view = array.sharing.view();
            if (view == null || view.original.array() == null) {
                outer = null;
                outerOriginal = null;
                seen = array.stamp();
            } else {
                synchronized (view) {
                    outer = view;
                    outerOriginal = view.original;
                    seen = view.seen;
                }
            }
        }

        public HostArray array() {
            return array;
        }

        /**
         * Makes the result of the selection a view.
         *
         * @param step from the array's own selection, or null, to the result's, or null for a copy
         */
        public void link(HostArray result, UnaryOperator<Selection> step) {
            Selection selection =
                    result.size() == 0 ? null : step.apply(outer == null ? null : outer.selection);
            if (selection == null) {
                return;
            }
            View view = new View(result, selection);
            synchronized (array.sharing.editLock()) {
                if (outer == null) {
                    view.join(array.sharing.asOriginal(), seen);
                } else {
                    // Another thread's edit may have rebuilt the original since.
                    view.join(outer.original, outer.original == outerOriginal ? seen : NOTHING);
                }
            }
            result.sharing.becomeView(view, array.sharing);
        }
    }

    private View(HostArray array, Selection selection) {
        this.array = array;
        this.selection = selection;
    }

    boolean hasSeen(HostArray whole) {
        return whole.stamp().equals(seen);
    }

    boolean isOf(HostArray whole) {
        return original.array() == whole;
    }

    /** Tells whether two views have an element in common. */
    boolean overlaps(View other) {
        if (original != other.original) {
            return false;
        }
        try (NDManager scratch = new Manager(array.getManager().getEngine(), null)) {
            Supplier<NDArray> common =
                    () -> {
                        NDArray ones = scratch.ones(array.getShape());
                        NDArray marked = selection.restore(scratch.zeros(original.shape), ones);
                        return other.selection.select(marked).max();
                    };
            return Dispatch.atOnce(() -> new NDList(common.get())).head().getFloat() > 0;
        }
    }

    /** Gives the view the original's present values, if it lacks them. */
    void follow() {
        boolean isDone = false;
        while (!isDone) {
            Object before;
            HostArray whole;
            synchronized (this) {
                before = seen;
                whole = original.array();
            }
            Object now = whole == null ? before : whole.stamp();
            isDone = now.equals(before) || selectAgain(whole, before, now);
        }
    }

    /** Gives the view and its original new values. The caller has the turn to edit them. */
    void edit(HostArray values) {
        original.requireNoParameter();
        if (!hasValues(original.array())) {
            rebuildOriginal();
        }
        HostArray whole = original.array();
        Object now = seen;
        if (hasValues(whole)) {
            try (HostArray edited =
                    computed(() -> selection.putBack(whole, values), whole.isVariable())) {
                edited.node().used = true; // Nobody need ever read it.
                whole.sharing.editPart(() -> whole.assign(edited));
            }
            now = whole.stamp();
        }
        synchronized (this) {
            seen = now;
            array.store(values);
        }
    }

    /** Ends the sharing. */
    void leave() {
        if (array.role() != Role.PLAIN && !array.isReleased()) {
            original.addParameter(array);
        }
        original.remove(this);
    }

    /** No lock is held while it computes. Returns false if another thread has got there first. */
    private boolean selectAgain(HostArray whole, Object before, Object now) {
        // Only a view that this collector has made passes a gradient on to a variable.
        boolean isConstant = whole.isVariable() && madeIn != Recording.currentNumber();
        try (HostArray values =
                computed(
                        () -> selection.select(isConstant ? whole.stopGradient() : whole), false)) {
            synchronized (this) {
                if (seen != before) {
                    return false;
                }
                seen = now;
                array.slot.expectEditsOfParts();
                array.store(values);
                return true;
            }
        }
    }

    /**
     * Puts a lost original together from those of its views that still have their values, so that
     * they go on sharing them. The others stay behind, and go on throwing when they are read.
     */
    private void rebuildOriginal() {
        Original lost = original;
        HostArray whole = lost.array();
        List<View> left =
                lost.views().stream()
                        .filter(view -> whole == null || view.hasSeen(whole))
                        .filter(view -> hasValues(view.array))
                        .toList();
        if (left.stream().allMatch(view -> view == this)) {
            return;
        }
        NDManager own = new Manager(array.getManager().getEngine(), null);
        NDArray known = own.zeros(lost.shape, array.getDataType());
        for (View view : left) {
            try (NDArray before = known) {
                known = computed(() -> view.selection.restore(before, view.array), true);
            }
        }
        HostArray standIn = HostArray.of(known);
        standIn.moveTo(own);
        standIn.placeOn(array.gpu());
        standIn.sharing.shareLockOf(array.sharing);
        Original next = lost.succeededBy(standIn);
        for (View view : left) {
            view.join(next, standIn.stamp());
            lost.remove(view);
        }
    }

    private void join(Original joined, Object stamp) {
        synchronized (this) {
            original = joined;
            seen = stamp;
        }
        joined.add(this);
    }

    /** Only a try can tell whether a recording that has ended can still give an array's values. */
    private static boolean hasValues(HostArray array) {
        Node node = array == null ? null : array.nodeIfOpen();
        if (node == null || node.isOnHost() || node.isLoose() || node.recording.isOpen()) {
            return array != null && !array.isReleased();
        }
        try {
            array.payload();
            return true;
        } catch (IllegalStateException e) {
            return false;
        }
    }

    private static HostArray computed(Supplier<NDArray> operations, boolean atOnce) {
        Supplier<NDList> listed = () -> new NDList(operations.get());
        Recording recording = Recording.current();
        if (recording == null) {
            return HostArray.of(Dispatch.together(listed).head());
        }
        boolean isRecorded = Dispatch.isDeferred() && !atOnce;
        return HostArray.of(
                (isRecorded ? recording.unseen(listed) : Dispatch.atOnce(listed)).head());
    }
}
