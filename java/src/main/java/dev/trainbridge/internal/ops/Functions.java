package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;

/** Mathematical functions that are made of the table's operations. */
public final class Functions {
    private Functions() {}

    public static NDArray cbrt(NDArray x) {
        return Elementwise.fused(() -> root(Elementwise.asReal(x), 3));
    }

    /** Rounds towards zero. */
    public static NDArray trunc(NDArray x) {
        return Elementwise.fused(() -> x.abs().floor().mul(x.sign()));
    }

    /** Rounds halves away from zero. */
    public static NDArray round(NDArray x) {
        // With a whole half, the sum would itself be rounded up for 0.49999997f or 8388609f.
        double half = x.getDataType() == DataType.FLOAT64 ? Math.nextDown(.5) : Math.nextDown(.5f);
        return Elementwise.fused(() -> x.abs().add(half).floor().mul(x.sign()));
    }

    /** Returns the greater of each pair, or NaN if either is. */
    public static NDArray maximum(NDArray x, NDArray y) {
        return Elementwise.fused(() -> firstWhere(x.gte(y), x, y));
    }

    /** Returns the lesser of each pair, or NaN if either is. */
    public static NDArray minimum(NDArray x, NDArray y) {
        return Elementwise.fused(() -> firstWhere(x.lte(y), x, y));
    }

    /** Returns the angle of each point (x, y). */
    public static NDArray atan2(NDArray y, NDArray x) {
        return Elementwise.fused(
                () -> {
                    // The lesser over the greater, so that neither a value nor a gradient divides
                    // by 0.
                    NDArray steep = y.abs().gt(x.abs());
                    NDArray angle =
                            Elementwise.real(
                                    "atan",
                                    Elementwise.where(steep, x, y)
                                            .div(Elementwise.where(steep, y, x.add(x.eq(0)))));
                    NDArray halfTurn =
                            y.gte(0).toType(angle.getDataType(), false).mul(2).sub(1).mul(Math.PI);
                    return Elementwise.where(
                            steep, halfTurn.div(2).sub(angle), angle.add(halfTurn.mul(x.lt(0))));
                });
    }

    /** Returns {@code x * log(y)}, and 0 where x is 0. */
    public static NDArray xlogy(NDArray x, NDArray y) {
        return Elementwise.fused(
                () ->
                        x.mul(
                                Elementwise.where(
                                                x.eq(0).logicalAnd(y.lte(0)),
                                                Elementwise.scalarLike(y, 1),
                                                y)
                                        .log()));
    }

    /** Returns the p-norm over axes. */
    public static NDArray norm(NDArray x, double p, int[] axes, boolean keepDims) {
        return Elementwise.fused(
                () ->
                        p == 0
                                ? x.neq(0)
                                        .toType(Elementwise.commonType(x, 1f), false)
                                        .sum(axes, keepDims)
                                : root(x.abs().pow(p).sum(axes, keepDims), p));
    }

    /** Returns the root with the sign of x. At 0, where it has no gradient, it is given 0. */
    public static NDArray root(NDArray x, double degree) {
        NDArray size = x.abs().add(x.eq(0));
        return (degree == 2 ? size.sqrt() : size.pow(1 / degree)).mul(x.sign());
    }

    /** Returns running products. Each round doubles the number of factors in them. */
    public static NDArray cumProd(NDArray x, int axis) {
        int along = Shapes.axis(x.getShape(), axis);
        long size = x.size(along);
        return Elementwise.fused(
                () -> {
                    NDArray products = x.duplicate();
                    for (long reach = 1; reach < size; reach *= 2) {
                        NDArray later =
                                Shapes.narrow(products, along, reach, size)
                                        .mul(Shapes.narrow(products, along, 0, size - reach));
                        products = Shapes.narrow(products, along, 0, reach).concat(later, along);
                    }
                    return products;
                });
    }

    /** Takes the differences between neighbours, this many times over. */
    public static NDArray diff(NDArray x, int times, int axis) {
        int along = Shapes.axis(x.getShape(), axis);
        Settings.check(times >= 0, "A difference cannot be taken " + times + " times.");
        return Elementwise.fused(
                () -> {
                    NDArray rest = x.duplicate();
                    for (long size = x.size(along);
                            size > Math.max(0, x.size(along) - times);
                            size--) {
                        rest =
                                Shapes.narrow(rest, along, 1, size)
                                        .sub(Shapes.narrow(rest, along, 0, size - 1));
                    }
                    return rest;
                });
    }

    /** Returns the middle value over axes, or the lower of the two in the middle. */
    public static NDArray median(NDArray x, int[] axes) {
        return Elementwise.fused(
                () -> {
                    NDArray sorted = sortedLast(x, axes);
                    return sorted.get("..., {}", (sorted.size(-1) - 1) / 2);
                });
    }

    /** Returns a percentile over axes, interpolated between the two nearest values. */
    public static NDArray percentile(NDArray x, double percent, int[] axes) {
        Settings.check(
                percent >= 0 && percent <= 100,
                "The percentile is " + percent + ". Give one from 0 to 100.");
        return Elementwise.fused(
                () -> {
                    NDArray sorted = sortedLast(Elementwise.asReal(x), axes);
                    double place = percent / 100 * (sorted.size(-1) - 1);
                    NDArray below = sorted.get("..., {}", (long) place);
                    return place % 1 == 0
                            ? below
                            : below.add(
                                    sorted.get("..., {}", (long) place + 1)
                                            .sub(below)
                                            .mul(place % 1));
                });
    }

    /** Inverts the matrices on the last two axes. */
    public static NDArray inverse(NDArray x) {
        if (x.getShape().dimension() < 2 || x.size(-1) != x.size(-2)) {
            throw new DataException(
                    "An array of shape " + x.getShape() + " has no inverse. Give square matrices.");
        }
        return Elementwise.real("inverse", x);
    }

    /** A NaN fails every comparison, so one in y is taken anyhow, and one in x is looked for. */
    private static NDArray firstWhere(NDArray wins, NDArray x, NDArray y) {
        return Elementwise.where(x.getDataType().isFloating() ? wins.neq(x.isNaN()) : wins, x, y);
    }

    private static NDArray sortedLast(NDArray x, int[] axes) {
        NDArray moved = Rearranging.toEnd(x, axes);
        return Rearranging.flatten(moved, -axes.length, -1).sort();
    }
}
