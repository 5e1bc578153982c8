package dev.trainbridge.internal.params;

import java.io.BufferedInputStream;
import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.util.ArrayList;
import java.util.List;

/** A stream of parameters that changes its block only if all of it proves sound. */
public final class Loading extends DataInputStream {
    private final List<Runnable> changes = new ArrayList<>();
    private final List<Runnable> undoings = new ArrayList<>();
    private boolean committed;

    Loading(InputStream source) {
        super(new BufferedInputStream(source));
    }

    /** Holds a change back. From a stream of the user's own it is made at once. */
    public static void whenSound(DataInputStream in, Runnable change) {
        if (in instanceof Loading loading) {
            loading.changes.add(change);
        } else {
            change.run();
        }
    }

    /** Notes how to take back what could not wait. */
    public static void ifUnsound(DataInputStream in, Runnable undoing) {
        if (in instanceof Loading loading) {
            loading.undoings.add(0, undoing);
        }
    }

    void commit() {
        committed = true;
        changes.forEach(Runnable::run);
    }

    @Override
    public void close() throws IOException {
        if (!committed) {
            undoings.forEach(Runnable::run);
        }
        super.close();
    }
}
