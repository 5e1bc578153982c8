package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.lang.ref.WeakReference;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;

/**
 * Makes an array share its elements with the one that it was taken from, as a view does on DJL's
 * PyTorch engine. Values never change here. So an edit of a view gives the original new values at
 * once, and a view whose original has changed selects its own again when it is next used.
 */
public final class View {
    private final Original original;
    private final Selection selection;
    private final long madeIn = Recording.currentNumber();
    private volatile Object seen;

    /** Which of the original's elements a view has. */
    public interface Selection {
        NDArray select(NDArray original);

        /** Returns a copy of the original, with these values for the selected elements. */
        NDArray putBack(NDArray original, NDArray values);
    }

    /** The array that views were taken from. Its values outlive it while they need them. */
    static final class Original {
        private volatile HostArray array; // Null once the views have only their own values.
        private boolean isStandIn;
        private int views;
        private Object seenByAll;
        private List<WeakReference<HostArray>> parameters = List.of();

        Original(HostArray array) {
            this.array = array;
        }

        /** Is told that the array is about to close, or to get values that are not shared. */
        synchronized void outliveArray() {
            boolean isNeeded =
                    views > 0
                            && array.canBeViewed()
                            && array.keeper() == null
                            && (views > 1
                                    || array.isGradient()
                                    || !array.stamp().equals(seenByAll));
            array = isNeeded ? array.standIn() : null;
            isStandIn = isNeeded;
        }

        /** Throws if an edit would have to reach a parameter, which has values of its own. */
        void requireNoParameter() {
            for (WeakReference<HostArray> reference : parameters) {
                HostArray parameter = reference.get();
                if (parameter != null && !parameter.isReleased()) {
                    throw new UnsupportedOperationException(
                            "A parameter was made of this array's elements, by get or reshape, and"
                                    + " an edit here would not reach it. Edit the parameter's own"
                                    + " array, or make it of a duplicate.");
                }
            }
        }

        private synchronized void addView(Object seen) {
            seenByAll = views++ == 0 ? seen : seenByAll;
        }

        private synchronized void removeView() {
            if (--views == 0) {
                seenByAll = null;
                if (isStandIn) {
                    array.close();
                }
            }
        }

        private synchronized void addParameter(HostArray parameter) {
            parameters =
                    Stream.concat(parameters.stream(), Stream.of(new WeakReference<>(parameter)))
                            .toList();
        }
    }

    private View(Original original, Selection selection, Object seen) {
        this.original = original;
        this.selection = selection;
        this.seen = seen;
        original.addView(seen);
    }

    /**
     * Makes the result of a selection a view of its source.
     *
     * @param step from the source's own selection, or null, to the result's, or null for a copy
     */
    public static void link(HostArray source, HostArray result, UnaryOperator<Selection> step) {
        if (result.size() == 0) {
            return;
        }
        View outer = source.view();
        HostArray shared = outer == null ? null : outer.arrayOrNull();
        Selection selection = step.apply(shared == null ? null : outer.selection);
        if (selection != null && shared != null && isLeftOver(shared.nodeIfOpen())) {
            // The original may lose its values, and could then not bring an edit to the source.
            shared = null;
            selection = step.apply(null);
        }
        if (selection != null) {
            result.setView(
                    shared == null
                            ? new View(source.asOriginal(), selection, source.stamp())
                            : new View(outer.original, selection, outer.seen));
        }
    }

    /** Gives the view the original's present values, if it lacks them. */
    void follow(HostArray view) {
        HostArray array = arrayOrNull();
        Object now = array == null ? seen : array.stamp();
        if (now.equals(seen)) {
            return;
        }
        // Only a view that this collector has made passes a gradient on to a variable.
        boolean isConstant = array.isVariable() && madeIn != Recording.currentNumber();
        try (HostArray values =
                computed(
                        () -> selection.select(isConstant ? array.stopGradient() : array), false)) {
            seen = now;
            view.store(values);
        }
    }

    /** Gives the original the values that the view is about to get. */
    void passOn(HostArray values) {
        HostArray array = arrayOrNull();
        if (array == null || array.node().isLost()) {
            return;
        }
        HostArray whole;
        try {
            whole = computed(() -> selection.putBack(array, values), array.isVariable());
        } catch (IllegalStateException e) {
            if (isLeftOver(array.nodeIfOpen())) {
                return; // Its values cannot be had any more, so nobody can miss the edit.
            }
            throw e;
        }
        try (whole) {
            original.requireNoParameter();
            whole.node().used = true; // Nobody need ever read it.
            array.assign(whole);
        }
        seen = array.stamp();
    }

    /** Ends the sharing. */
    void leave(HostArray view) {
        if (view.role() != HostArray.Role.PLAIN && !view.isReleased()) {
            original.addParameter(view);
        }
        original.removeView();
    }

    private HostArray arrayOrNull() {
        HostArray array = original.array;
        return array != null && array.canBeViewed() ? array : null;
    }

    /** Tells whether a recording has ended without giving up these values. */
    private static boolean isLeftOver(Node node) {
        return node != null && !node.isOnHost() && !node.isLoose() && !node.recording.isOpen();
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
