package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.function.IntToDoubleFunction;

/**
 * Discrete Fourier transforms, as products with a matrix: their cost grows as the square of the
 * length. A complex array has a last axis of 2, which the axes that are named here do not count.
 */
public final class Fourier {
    private Fourier() {}

    /** Adds imaginary parts of zero. */
    public static NDArray complex(NDArray real) {
        return Elementwise.asReal(real).expandDims(-1).pad(new Shape(0, 1), 0);
    }

    public static NDArray conjugate(NDArray z) {
        return z.mul(z.getManager().create(new float[] {1, -1}));
    }

    /** Transforms an axis, which is first cut or padded with zeros to a length. */
    public static NDArray transform(NDArray z, long length, long axis, boolean inverse) {
        return product(
                z,
                axis,
                length,
                length,
                length,
                inverse ? 1 : -1,
                from -> inverse ? 1.0 / length : 1);
    }

    /** Transforms a real signal, and leaves out the half that mirrors the other. */
    public static NDArray half(NDArray real, long length, long axis) {
        return product(complex(real), axis, length, length, length / 2 + 1, -1, from -> 1);
    }

    /** Undoes {@link #half}. */
    public static NDArray signal(NDArray z, long length, long axis) {
        return product(
                        z,
                        axis,
                        length,
                        length / 2 + 1,
                        length,
                        1,
                        from -> (from == 0 || 2L * from == length ? 1.0 : 2.0) / length)
                .get("..., 0");
    }

    /** Transforms frames of a signal's last axis, into (..., frequencies, frames). */
    public static NDArray shortTime(
            NDArray signal, int length, long hop, boolean centre, NDArray window) {
        long size = signal.size(-1);
        int margin = centre ? length / 2 : 0;
        if (hop < 1 || margin >= size || size + 2 * margin < length || window.size() > length) {
            throw new DataException(
                    "Frames of "
                            + length
                            + ", "
                            + hop
                            + " apart, do not fit a signal of "
                            + size
                            + " and a window of "
                            + window.size()
                            + ". Shorten the frames or the window.");
        }
        Shape frames = new Shape((size + 2 * margin - length) / hop + 1, length);
        // The signal is mirrored at both of its ends.
        NDArray positions =
                Creation.computed(
                        signal.getManager(),
                        frames,
                        DataType.INT64,
                        i ->
                                size
                                        - 1
                                        - Math.abs(
                                                size
                                                        - 1
                                                        - Math.abs(
                                                                i / length * hop
                                                                        + i % length
                                                                        - margin)));
        long spare = length - window.size();
        NDArray framed =
                Shapes.take(signal, positions, signal.getShape().dimension() - 1)
                        .mul(window.pad(new Shape(spare / 2, spare - spare / 2), 0));
        return half(framed, length, -1).swapAxes(-2, -3);
    }

    private static NDArray product(
            NDArray z,
            long axis,
            long period,
            long inputs,
            long outputs,
            int sign,
            IntToDoubleFunction weight) {
        Settings.check(period > 0, "A transform's length is " + period + ". Give one above 0.");
        int along = Shapes.axis(z.getShape().slice(0, -1), (int) axis);
        long used = Math.min(inputs, z.size(along));
        NDArray matrix =
                Creation.computed(
                        z.getManager(),
                        new Shape(2 * used, 2 * outputs),
                        z.getDataType(),
                        i -> {
                            long row = i / (2 * outputs);
                            long column = i % (2 * outputs);
                            double angle =
                                    sign * 2 * Math.PI * (row / 2 * (column / 2) % period) / period;
                            long parts = column % 2 - row % 2;
                            return weight.applyAsDouble((int) row / 2)
                                    * (parts == 0 ? Math.cos(angle) : parts * Math.sin(angle));
                        });
        NDArray lines = Shapes.narrow(z, along, 0, used).swapAxes(along, -2);
        return Rearranging.flatten(lines, -2, -1)
                .matMul(matrix)
                .reshape(lines.getShape().slice(0, -2).add(outputs, 2))
                .swapAxes(along, -2);
    }
}
