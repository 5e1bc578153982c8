package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;

/** Filling the edges of an array, or the ends of its sequences. */
public final class Padding {
    private Padding() {}

    /** Pads by pairs of sizes, before and after, of which the first is for the last axis. */
    public static NDArray pad(NDArray x, Shape padding, double value) {
        int rank = x.getShape().dimension();
        if (padding.dimension() % 2 != 0 || padding.dimension() > 2 * rank || padding.size() < 0) {
            throw new DataException(
                    "The padding "
                            + padding
                            + " does not fit the shape "
                            + x.getShape()
                            + ". Give two sizes for each axis to pad, from the last axis on.");
        }
        return Elementwise.fused(
                new NDList(x),
                only -> {
                    NDArray fill =
                            Creation.computed(
                                    x.getManager(), new Shape(), x.getDataType(), i -> value);
                    NDArray padded = x.duplicate();
                    for (int pair = 0; pair < padding.dimension() / 2; pair++) {
                        int axis = rank - 1 - pair;
                        NDArray before =
                                fill.broadcast(
                                        Shape.update(
                                                padded.getShape(), axis, padding.get(2 * pair)));
                        NDArray after =
                                fill.broadcast(
                                        Shape.update(
                                                padded.getShape(),
                                                axis,
                                                padding.get(2 * pair + 1)));
                        padded = Shapes.concat(new NDList(before, padded, after), axis);
                    }
                    return padded;
                });
    }

    /** Sets what lies past each row's length, on axis 1, to a value. */
    public static NDArray mask(NDArray x, NDArray lengths, float value) {
        int rank = x.getShape().dimension();
        if (rank < 2 || !lengths.getShape().equals(new Shape(x.size(0)))) {
            throw new DataException(
                    "Lengths of shape "
                            + lengths.getShape()
                            + " cannot mask the shape "
                            + x.getShape()
                            + ". Give an array of rows and time steps, and one length for each"
                            + " row.");
        }
        return Elementwise.fused(
                new NDList(x),
                only -> {
                    Shape ones = Window.all(rank, 1);
                    NDArray steps =
                            x.getManager()
                                    .arange((int) x.size(1))
                                    .reshape(Shape.update(ones, 1, x.size(1)));
                    NDArray inside = steps.lt(lengths.reshape(Shape.update(ones, 0, x.size(0))));
                    NDArray masked =
                            Elementwise.where(
                                    inside,
                                    x,
                                    Creation.computed(
                                            x.getManager(),
                                            new Shape(),
                                            x.getDataType(),
                                            i -> value));
                    HostArray.of(masked).moveTo(x.getManager());
                    return masked;
                });
    }
}
