package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.types.Shape;
import java.lang.ref.WeakReference;
import java.util.Collections;
import java.util.List;
import java.util.Set;
import java.util.WeakHashMap;
import java.util.stream.Stream;

/** The array that views were taken from. Its values outlive it while they need them. */
final class Original {
    final Shape shape;

    private final Set<View> views = Collections.newSetFromMap(new WeakHashMap<>(2));
    private volatile HostArray array; // Null once the views have only their own values.
    private volatile List<WeakReference<HostArray>> parameters = List.of();
    private boolean isStandIn;

    Original(HostArray array) {
        this.array = array;
        shape = array.getShape();
    }

    /** Returns the array, or null if the views have only their own values. */
    HostArray array() {
        HostArray present = array;
        return present != null && present.canBeViewed() ? present : null;
    }

    synchronized List<View> views() {
        return List.copyOf(views);
    }

    /** Returns one that goes on in its place, with an array that only views will use. */
    Original succeededBy(HostArray standIn) {
        Original next = new Original(standIn);
        next.isStandIn = true;
        next.parameters = parameters;
        return next;
    }

    /** Is told that the array is about to close, or to get values that are not shared. */
    synchronized void outliveArray() {
        isStandIn =
                !views.isEmpty()
                        && array.canBeViewed()
                        && array.keeper() == null
                        && (views.size() > 1
                                || array.isGradient()
                                || !views.stream().allMatch(view -> view.hasSeen(array)));
        array = isStandIn ? array.standIn() : null;
    }

    /** Does the same for an array whose values lie elsewhere, so that nothing can stand in. */
    void handValuesToViews() {
        views().forEach(View::follow);
        array = null;
    }

    /** Throws if an edit would have to reach a parameter, which has values of its own. */
    void requireNoParameter() {
        for (WeakReference<HostArray> reference : parameters) {
            HostArray parameter = reference.get();
            if (parameter != null && !parameter.isReleased()) {
                throw new UnsupportedOperationException(
                        "A parameter was made of this array's elements, by get or reshape, and an"
                                + " edit here would not reach it. Edit the parameter's own array,"
                                + " or make it of a duplicate.");
            }
        }
    }

    synchronized void add(View view) {
        views.add(view);
    }

    synchronized void remove(View view) {
        views.remove(view);
        if (isStandIn && views.isEmpty()) {
            array.close();
        }
    }

    synchronized void addParameter(HostArray parameter) {
        parameters =
                Stream.concat(parameters.stream(), Stream.of(new WeakReference<>(parameter)))
                        .toList();
    }
}
