package dev.trainbridge.internal.array;

/** Which other arrays an array shares its elements with: as a {@link View}, or as their source. */
public final class Sharing {
    private final HostArray array;
    private volatile View view; // Null unless it shares another array's elements.
    private volatile Original viewed; // Null unless others share its own.
    private Object editLock; // The same for all that share.

    Sharing(HostArray array) {
        this.array = array;
    }

    public static Sharing of(HostArray array) {
        return array.sharing;
    }

    /**
     * Runs an edit of some elements. It reads the others and writes them back, so threads that edit
     * different parts of one array take turns.
     */
    public void editPart(Runnable edit) {
        synchronized (editLock()) {
            array.storage().slot.expectEditsOfParts();
            edit.run();
        }
    }

    /** Tells whether an edit of the array could show in another. */
    public boolean overlaps(HostArray other) {
        View own = view;
        View theirs = other.sharing.view;
        if (own != null && theirs != null) {
            return own.overlaps(theirs);
        }
        return own != null ? own.isOf(other) : theirs != null && theirs.isOf(array);
    }

    /** Has the array share its elements with no other from now on. */
    public void stop() {
        View left;
        Original original;
        synchronized (this) {
            left = view;
            original = viewed;
            view = null;
            viewed = null;
        }
        if (left != null) {
            left.leave();
        }
        if (original != null) {
            original.outliveArray();
        }
    }

    /** Leaves the views that were taken from the array with the values that it has now. */
    public void leaveViews() {
        Original original;
        synchronized (this) {
            original = viewed;
            viewed = null;
        }
        if (original != null && (array.isVariable() || array.isGradient())) {
            original.handValuesToViews();
        } else if (original != null) {
            original.outliveArray();
        }
    }

    boolean isView() {
        return view != null;
    }

    boolean isViewed() {
        return viewed != null;
    }

    View view() {
        return view;
    }

    void becomeView(View made, Sharing source) {
        shareLockOf(source);
        view = made;
    }

    void shareLockOf(Sharing other) {
        Object lock = other.editLock();
        synchronized (this) {
            editLock = lock;
        }
    }

    synchronized Original asOriginal() {
        if (viewed == null) {
            viewed = new Original(array);
        }
        return viewed;
    }

    /** Gives a view the present values of its original. */
    void catchUp() {
        View own = view;
        if (own != null) {
            own.follow();
        }
    }

    /** Gives the array, and all that share its elements, new values. */
    void assign(HostArray values) {
        Original original = viewed;
        if (original != null) {
            original.requireNoParameter();
        }
        View own = view;
        if (own == null) {
            array.store(values);
        } else {
            editPart(() -> own.edit(values));
        }
    }

    Object editLock() {
        if (array.isGradient()) {
            return array.gradientOwner().sharing.editLock();
        }
        synchronized (this) {
            if (editLock == null) {
                editLock = new Object();
            }
            return editLock;
        }
    }
}
