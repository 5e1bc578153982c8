package dev.trainbridge.djl.array;

import static dev.trainbridge.djl.array.DjlManager.unwrap;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.index.NDArrayIndexer;
import ai.djl.ndarray.index.NDIndex;
import ai.djl.ndarray.index.dim.NDIndexBooleans;
import ai.djl.ndarray.index.dim.NDIndexElement;
import ai.djl.ndarray.index.dim.NDIndexFixed;
import ai.djl.ndarray.index.dim.NDIndexNull;
import ai.djl.ndarray.index.dim.NDIndexPick;
import ai.djl.ndarray.index.dim.NDIndexSlice;
import ai.djl.ndarray.index.dim.NDIndexTake;
import ai.djl.ndarray.index.full.NDIndexFullPick;
import ai.djl.ndarray.index.full.NDIndexFullSlice;
import ai.djl.ndarray.index.full.NDIndexFullTake;
import ai.djl.ndarray.types.Shape;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.array.View;
import dev.trainbridge.internal.ops.Assignment;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Index;
import dev.trainbridge.internal.ops.Reductions;
import dev.trainbridge.internal.ops.Shapes;
import java.util.List;
import java.util.Objects;
import java.util.function.UnaryOperator;
import java.util.stream.DoubleStream;

/** Puts DJL's indices into our words. What is got belongs to one manager. */
final class Indexer extends NDArrayIndexer {
    private final NDManager manager;

    Indexer(NDManager manager) {
        this.manager = manager;
    }

    /**
     * Returns positions on an axis, with those that count from its end made to count from its
     * front.
     */
    static dev.trainbridge.ndarray.NDArray fromFront(NDArray index, long size) {
        dev.trainbridge.ndarray.NDArray positions = unwrap(index);
        // Positions that are yet to be computed are left alone. A negative one is refused then.
        if (!Values.areKnown(positions)) {
            return positions;
        }
        double[] given = Values.doubles(positions);
        return DoubleStream.of(given).allMatch(at -> at >= 0)
                ? positions
                : Creation.computed(
                        positions.getManager(),
                        positions.getShape(),
                        dev.trainbridge.ndarray.types.DataType.FLOAT64,
                        i -> given[i] < 0 ? given[i] + size : given[i]);
    }

    /** Applies a selection, and leaves nothing in the array's own manager, which may live long. */
    NDArray select(NDArray array, UnaryOperator<dev.trainbridge.ndarray.NDArray> selection) {
        if (!(manager instanceof DjlManager own)) {
            try (NDManager scratch = array.getManager().newSubManager()) {
                return manager.from(new Indexer(scratch).select(array, selection));
            }
        }
        HostArray source = HostArray.of(unwrap(array));
        dev.trainbridge.ndarray.NDArray selected;
        if (source.canShare()) {
            try (dev.trainbridge.ndarray.NDArray shared = source.duplicateIn(own.ours())) {
                selected = selection.apply(shared);
            }
        } else {
            selected = selection.apply(source);
        }
        selected.setName(null);
        return new DjlArray(own, array.getDevice(), selected, array.getDataType());
    }

    @Override
    public NDArray get(NDArray array, NDIndex index) {
        if (index.stream().anyMatch(NDIndexPick.class::isInstance)) {
            NDIndexFullPick pick = NDIndexFullPick.fromIndex(index, array.getShape()).orElse(null);
            if (pick != null) {
                return get(array, pick);
            }
        }
        Index entries = entries(index, array.getShape());
        View.Source source = array instanceof DjlArray own ? own.now() : null;
        NDArray selected = select(array, entries::applyTo);
        return source != null && selected instanceof DjlArray
                ? ManagedArray.view(source, selected, entries::viewOf)
                : selected;
    }

    @Override
    public NDArray get(NDArray array, NDIndexFullPick pick) {
        dev.trainbridge.ndarray.NDArray choices = unwrap(pick.getIndices());
        int axis = pick.getAxis();
        boolean several =
                choices.getShape().dimension() == array.getShape().dimension()
                        && choices.size() != Shapes.without(unwrap(array).getShape(), axis).size();
        return select(
                array,
                x ->
                        Elementwise.fused(
                                () ->
                                        several
                                                ? x.gather(choices, axis)
                                                : Reductions.pick(x, choices, axis)
                                                        .expandDims(axis)));
    }

    @Override
    public NDArray get(NDArray array, NDIndexFullTake take) {
        return get(
                array, new NDIndex().addAllDim(take.getAxis()).addIndices("{}", take.getIndices()));
    }

    @Override
    public NDArray get(NDArray array, NDIndexFullSlice slice) {
        return get(array, indexOf(slice)).squeeze(slice.getToSqueeze());
    }

    @Override
    public void set(NDArray array, NDIndex index, Object value) {
        dev.trainbridge.ndarray.NDArray target = unwrap(array);
        Index entries = entries(index, array.getShape());
        if (value instanceof Number number) {
            try (dev.trainbridge.ndarray.NDArray scalar = Elementwise.scalarLike(target, number)) {
                Assignment.set(target, entries, scalar);
            }
        } else {
            Assignment.set(target, entries, unwrap((NDArray) value));
        }
    }

    @Override
    public void set(NDArray array, NDIndexFullSlice slice, NDArray value) {
        set(array, indexOf(slice), value);
    }

    @Override
    public void set(NDArray array, NDIndexFullSlice slice, Number value) {
        set(array, indexOf(slice), value);
    }

    private static NDIndex indexOf(NDIndexFullSlice slice) {
        NDIndex index = new NDIndex();
        for (int axis = 0; axis < slice.getMin().length; axis++) {
            index.addSliceDim(slice.getMin()[axis], slice.getMax()[axis], slice.getStep()[axis]);
        }
        return index;
    }

    private static Index entries(NDIndex index, Shape shape) {
        List<NDIndexElement> elements = index.getIndices();
        int spare = shape.dimension() - elements.stream().mapToInt(Indexer::axesOf).sum();
        Index entries = new Index();
        int axis = 0;
        for (int i = 0; i < elements.size(); i++) {
            if (i == index.getEllipsisIndex()) {
                entries.ellipsis();
                axis += spare;
            }
            NDIndexElement element = elements.get(i);
            if (element instanceof NDIndexFixed fixed) {
                entries.fix(fixed.getIndex());
            } else if (element instanceof NDIndexSlice range) {
                entries.slice(
                        range.getMin(),
                        range.getMax(),
                        Objects.requireNonNullElse(range.getStep(), 1L));
            } else if (element instanceof NDIndexBooleans mask) {
                entries.take(
                        unwrap(mask.getIndex())
                                .toType(dev.trainbridge.ndarray.types.DataType.BOOLEAN, false));
            } else if (element instanceof NDIndexTake take && isOneNumber(take.getIndex())) {
                entries.fix(take.getIndex().toArray()[0].longValue());
            } else if (element instanceof NDIndexTake take) {
                entries.take(fromFront(take.getIndex(), spare < 0 ? 0 : shape.get(axis)));
            } else if (element instanceof NDIndexPick pick) {
                entries.pick(unwrap(pick.getIndex()));
            } else if (element instanceof NDIndexNull) {
                entries.insert();
            } else {
                entries.slice(null, null, 1);
            }
            axis += axesOf(element);
        }
        return entries;
    }

    /** Such an index gives a view. In a pass, to read a computed one would cost another run. */
    private static boolean isOneNumber(NDArray index) {
        return index.isScalar()
                && index.getDataType().isInteger()
                && (!Dispatch.isDeferred() || Values.areKnown(unwrap(index)));
    }

    private static int axesOf(NDIndexElement element) {
        return element instanceof NDIndexNull ? 0 : element.getRank();
    }
}
