package dev.trainbridge.internal.session;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.SavedState;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Numbers;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.RowFlow;
import dev.trainbridge.internal.array.ShapeInference;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.function.Function;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;

/**
 * Records a loss or a block again, on other rows, and puts its state back. That computes only what
 * the code reads, and it is given zeros if it reads nothing.
 */
final class Trial {
    private static final int CALLS_THAT_SHOW_A_TREND = 12;

    private final Code code;
    private final Numbers real;
    private final boolean reads;
    private final List<String> places;
    private final List<double[]> history = new ArrayList<>(); // The real call's numbers are first.
    private SavedState state;
    private boolean hasState;

    /** A function of a batch's arrays, which have their rows on these axes, or -1. */
    record Code(
            UnaryOperator<NDList> function,
            NDList arrays,
            int[] axes,
            Supplier<SavedState> saving) {}

    /** So many copies of the rows from one up to another. */
    record Rows(long from, long to, int copies) {}

    /** The code cannot run on other rows, or would have changed an older array. */
    static final class Failure extends Exception {
        private static final long serialVersionUID = 1L;
    }

    Trial(Code code, Numbers real) {
        this.code = code;
        this.real = real;
        reads = real.followReads();
        places = real.places();
        history.add(real.values());
    }

    /** Tells whether a call has changed a state that was put back. */
    boolean hasState() {
        return hasState;
    }

    /** Returns what each of the real call's numbers is on copies of the batch, or NaN if unused. */
    double[] numbersOn(int copies) throws Failure {
        return run(new Rows(0, real.rows(), copies), 1, () -> {}, tried -> tried.valuesAt(places));
    }

    /** Calls the code so many times in its recording, and looks at the last. */
    <T> T run(Rows rows, int calls, Runnable before, Function<Numbers, T> look) throws Failure {
        state = state == null ? code.saving.get() : state;
        Randomness.Aside sameDraws = Randomness.aside(0);
        Recording recording = Recording.open(Recording.Purpose.TRYING, null);
        try (sameDraws;
                recording;
                NDManager scratch = code.arrays.getManager().getEngine().newBaseManager()) {
            Numbers tried = null;
            for (int call = 0; call < calls; call++) {
                NDList given = new NDList();
                for (int i = 0; i < code.axes.length; i++) {
                    given.add(cut(scratch, code.arrays.get(i), code.axes[i], rows));
                    given.get(i).setName(code.arrays.get(i).getName());
                }
                before.run();
                NDList results = code.function.apply(new NDList(given));
                long count = (rows.to - rows.from) * rows.copies;
                tried = new Numbers(new RowFlow(results, given, code.axes, count));
                history.add(tried.valuesAt(places));
            }
            return look.apply(tried);
        } catch (RuntimeException forTheseRowsOnly) {
            throw new Failure();
        } finally {
            hasState |= state.restore();
        }
    }

    /**
     * For code that has given two results for the same rows. Random numbers may do that, but a
     * schedule that was not put back has been moved on by our calls.
     */
    void requireNoTrend() throws Failure {
        while (history.size() <= CALLS_THAT_SHOW_A_TREND && hasTrend(2)) {
            numbersOn(1);
        }
        if (hasTrend(3)) {
            throw new EngineException(
                    "The loss or the block had to be tried on other rows, and that has moved on a"
                            + " counter which cannot be put back, such as a static or a concurrent"
                            + " one. Keep it in a field of the loss or the block, or move it on"
                            + " between steps.");
        }
    }

    /** Tells whether a number has taken so many values, and has only risen or only fallen. */
    private boolean hasTrend(int least) {
        return IntStream.range(0, places.size()).anyMatch(i -> hasTrend(i, least));
    }

    private boolean hasTrend(int index, int least) {
        int rises = 0;
        int falls = 0;
        for (int call = 1; call < history.size(); call++) {
            rises += history.get(call)[index] > history.get(call - 1)[index] ? 1 : 0;
            falls += history.get(call)[index] < history.get(call - 1)[index] ? 1 : 0;
        }
        return Math.min(rises, falls) == 0 && 1 + rises + falls >= least;
    }

    private NDArray cut(NDManager scratch, NDArray array, int axis, Rows rows) {
        Shape shape = array.getShape();
        long each = axis < 0 ? 0 : shape.get(axis) / real.rows();
        if (!reads) {
            long length = each * (rows.to - rows.from) * rows.copies;
            shape = axis < 0 ? shape : Shape.update(shape, axis, length);
            return ShapeInference.zeros(scratch, shape, array.getDataType());
        }
        NDArray copy = array.duplicate();
        HostArray.of(copy).moveTo(scratch);
        if (axis < 0) {
            return copy;
        }
        NDArray part = Shapes.narrow(copy, axis, each * rows.from, each * rows.to);
        return NDArrays.concat(new NDList(Collections.nCopies(rows.copies, part)), axis);
    }
}
