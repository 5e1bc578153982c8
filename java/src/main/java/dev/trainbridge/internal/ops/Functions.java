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
        return Elementwise.rounded(x, real -> real.abs().floor().mul(real.sign()));
    }

    /** Rounds halves away from zero. */
    public static NDArray round(NDArray x) {
        // With a whole half, the sum would itself be rounded up for 0.49999997f or 8388609f.
        double half = x.getDataType() == DataType.FLOAT64 ? Math.nextDown(.5) : Math.nextDown(.5f);
        return Elementwise.rounded(x, real -> real.abs().add(half).floor().mul(real.sign()));
    }

    /** Rounds halves to the even neighbour. */
    public static NDArray roundToEven(NDArray x) {
        return Elementwise.rounded(
                x,
                real -> {
                    NDArray away = round(real);
                    NDArray isHalf = away.sub(real).abs().eq(0.5);
                    return Elementwise.where(isHalf, round(real.div(2)).mul(2), away);
                });
    }

    /** Returns the greater of each element and a number, or NaN if either is. */
    public static NDArray maximum(NDArray x, Number n) {
        return isBelowRange(x, n) ? x.duplicate() : x.maximum(Elementwise.scalarLike(x, n));
    }

    /** Returns the lesser of each element and a number, or NaN if either is. */
    public static NDArray minimum(NDArray x, Number n) {
        return isAboveRange(x, n) ? x.duplicate() : x.minimum(Elementwise.scalarLike(x, n));
    }

    /** Clips from below. Unlike in a maximum, an element at the bound keeps all its gradient. */
    public static NDArray atLeast(NDArray x, Number n) {
        if (!x.getDataType().isFloating()) {
            return maximum(x, n);
        }
        NDArray bound = Elementwise.scalarLike(x, n);
        return Elementwise.where(x.lt(bound), bound, x);
    }

    /** Clips from above, as {@link #atLeast} does from below. */
    public static NDArray atMost(NDArray x, Number n) {
        if (!x.getDataType().isFloating()) {
            return minimum(x, n);
        }
        NDArray bound = Elementwise.scalarLike(x, n);
        return Elementwise.where(x.gt(bound), bound, x);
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
                () -> {
                    NDArray wide = Elementwise.cast(y, Elementwise.commonType(x, y));
                    NDArray vanishes = x.eq(0).logicalAnd(y.lte(0));
                    return x.mul(
                            Elementwise.where(vanishes, Elementwise.scalarLike(y, 1), wide).log());
                });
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

    private static boolean isBelowRange(NDArray x, Number n) {
        return Elementwise.isOutOfRange(x, n) && n.longValue() < 0;
    }

    private static boolean isAboveRange(NDArray x, Number n) {
        return Elementwise.isOutOfRange(x, n) && n.longValue() > 0;
    }

    /** Values among which there is a NaN have no order, so they all become NaN. */
    private static NDArray sortedLast(NDArray x, int[] axes) {
        NDArray rows = Rearranging.flatten(Rearranging.toEnd(x, axes), -axes.length, -1);
        if (!x.getDataType().isFloating()) {
            return rows.sort();
        }
        NDArray hasNan = rows.isNaN().sum(new int[] {-1}, true).gt(0);
        return Elementwise.where(hasNan, Elementwise.scalarLike(x, Float.NaN), rows.sort());
    }
}
