package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Sharing;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Arrays;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/** Changing an array in place. */
public final class Assignment {
    private Assignment() {}

    /** Gives an array the values of a temporary one, which is closed. Returns the first. */
    public static NDArray overwrite(NDArray target, NDArray temporary) {
        if (!temporary.getShape().equals(target.getShape())) {
            throw new DataException(
                    "A result of shape "
                            + temporary.getShape()
                            + " cannot be stored in an array of shape "
                            + target.getShape()
                            + ". Use the operation that returns a new array.");
        }
        try (temporary;
                NDArray values = temporary.toType(target.getDataType(), false)) {
            HostArray.of(target).assign(HostArray.of(values));
        }
        return target;
    }

    /** Sets the elements that an index picks, broadcasting the value over them. */
    public static void set(NDArray target, Index index, NDArray value) {
        NDArray mask = index.onlyMask(target.getShape());
        Supplier<NDArray> edited =
                () ->
                        mask != null && fills(value)
                                ? filled(target, mask, value)
                                : replaced(target, index::applyTo, value);
        Sharing.of(HostArray.of(target)).editPart(() -> overwrite(target, edited.get()));
    }

    /** Returns a copy in which values replace the elements that {@code gather} would take. */
    public static NDArray scatter(NDArray target, NDArray index, NDArray values, int axis) {
        if (index.size() == 0) {
            return target.duplicate();
        }
        Index corner = new Index();
        LongStream.of(index.getShape().getShape()).forEach(size -> corner.slice(0L, size, 1));
        return replaced(target, positions -> positions.gather(index, axis), corner.applyTo(values));
    }

    /** Returns a copy in which a value replaces the elements that a selection would take. */
    public static NDArray replaced(
            NDArray target, UnaryOperator<NDArray> selection, NDArray value) {
        int size = (int) target.size();
        try (NDManager scratch = target.getManager().newSubManager()) {
            NDArray positions =
                    Dispatch.atOnce(
                                    () ->
                                            new NDList(
                                                    selection.apply(
                                                            scratch.arange(size)
                                                                    .reshape(target.getShape()))))
                            .head();
            // Every element is taken from the old values, or from the new ones that follow them.
            int[] sources = IntStream.range(0, size).toArray();
            int[] picked = positions.toIntArray();
            for (int i = 0; i < picked.length; i++) {
                sources[picked[i]] = size + i;
            }
            if (fills(value)) {
                NDArray mask =
                        Creation.computed(
                                scratch,
                                target.getShape(),
                                DataType.BOOLEAN,
                                i -> sources[i] < size ? 0 : 1);
                return filled(target, mask, value);
            }
            return Elementwise.fused(
                    () -> {
                        NDArray fresh =
                                fitted(
                                        value.toType(target.getDataType(), false),
                                        positions.getShape());
                        return Shapes.take(
                                        target.flatten().concat(fresh.flatten()),
                                        scratch.create(sources),
                                        0)
                                .reshape(target.getShape());
                    });
        }
    }

    /** In a graph, one number is put in by a mask, which reads nothing and keeps rows apart. */
    private static boolean fills(NDArray value) {
        return value.size() == 1 && Dispatch.isDeferred();
    }

    private static NDArray filled(NDArray target, NDArray mask, NDArray value) {
        Shape spare = Window.all(target.getShape().dimension() - mask.getShape().dimension(), 1);
        NDArray result =
                Elementwise.where(
                        mask.reshape(mask.getShape().addAll(spare)),
                        value.reshape().toType(target.getDataType(), false),
                        target);
        HostArray.of(result).moveTo(target.getManager());
        return result;
    }

    /** Axes of size 1 do not stand in the way. */
    private static NDArray fitted(NDArray value, Shape shape) {
        boolean fits =
                Arrays.equals(
                        LongStream.of(value.getShape().getShape())
                                .filter(size -> size != 1)
                                .toArray(),
                        LongStream.of(shape.getShape()).filter(size -> size != 1).toArray());
        return fits ? value : (value.size() == 1 ? value.reshape() : value).broadcast(shape);
    }
}
