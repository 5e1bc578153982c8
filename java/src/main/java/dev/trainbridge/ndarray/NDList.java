package dev.trainbridge.ndarray;

import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;

/** The arrays that a block takes or returns. Not thread-safe. */
public class NDList extends ArrayList<NDArray> implements AutoCloseable {
    private static final long serialVersionUID = 1L;

    public NDList() {}

    public NDList(int initialCapacity) {
        super(initialCapacity);
    }

    public NDList(NDArray... arrays) {
        super(Arrays.asList(arrays));
    }

    public NDList(Collection<NDArray> other) {
        super(other);
    }

    /** Returns the first array with this name, or null. */
    public NDArray get(String name) {
        return stream().filter(array -> name.equals(array.getName())).findFirst().orElse(null);
    }

    public boolean contains(String name) {
        return get(name) != null;
    }

    public NDArray head() {
        return get(0);
    }

    /** Returns the only array. */
    public NDArray singletonOrThrow() {
        if (size() != 1) {
            throw new IndexOutOfBoundsException(
                    "One array was expected, but the list holds "
                            + size()
                            + ". Pick one with get or head.");
        }
        return head();
    }

    /** Appends another list, and returns this one. */
    public NDList addAll(NDList other) {
        super.addAll(other);
        return this;
    }

    public NDList subNDList(int fromIndex) {
        return subNDList(fromIndex, size());
    }

    public NDList subNDList(int fromIndex, int toIndex) {
        return new NDList(subList(fromIndex, toIndex));
    }

    public Shape[] getShapes() {
        Shape[] shapes = new Shape[size()];
        Arrays.setAll(shapes, i -> get(i).getShape());
        return shapes;
    }

    public NDManager getManager() {
        return head().getManager();
    }

    /** Moves every array to another manager. */
    public void attach(NDManager manager) {
        forEach(array -> array.attach(manager));
    }

    /** Takes every array from its manager's care. */
    public void detach() {
        forEach(NDArray::detach);
    }

    /** Closes every array, and empties the list. */
    @Override
    public void close() {
        forEach(NDArray::close);
        clear();
    }
}
