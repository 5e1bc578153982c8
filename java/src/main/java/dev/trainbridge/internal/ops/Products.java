package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Map;
import java.util.stream.IntStream;

/** Products of vectors and matrices. */
public final class Products {
    private Products() {}

    /** Multiplies as NumPy's matmul does. */
    public static NDArray matMul(NDArray a, NDArray b) {
        Shape left = a.getShape();
        Shape right = b.getShape();
        if (left.isScalar()
                || right.isScalar()
                || left.tail() != right.get(Math.max(right.dimension() - 2, 0))) {
            throw new DataException(
                    "matMul cannot combine the shapes "
                            + left
                            + " and "
                            + right
                            + ". The first one's columns must be as many as the second one's"
                            + " rows.");
        }
        return Elementwise.fused(new NDList(a, b), pair -> multiply(pair.head(), pair.get(1)));
    }

    /** Multiplies as NumPy's dot does. */
    public static NDArray dot(NDArray a, NDArray b) {
        if (a.getShape().isScalar() || b.getShape().isScalar()) {
            return a.mul(b);
        }
        if (b.getShape().dimension() <= 2) {
            return matMul(a, b);
        }
        int inner = b.getShape().dimension() - 2;
        int[] innerFirst =
                IntStream.concat(
                                IntStream.of(inner),
                                IntStream.of(Reductions.allAxes(b)).filter(axis -> axis != inner))
                        .toArray();
        return matMul(a, b.transpose(innerFirst).reshape(b.size(inner), -1))
                .reshape(a.getShape().slice(0, -1).addAll(Shapes.without(b.getShape(), inner)));
    }

    private static NDArray multiply(NDArray a, NDArray b) {
        DataType type = Elementwise.commonType(a, b);
        if (!type.isFloating()) {
            return multiply(a.toType(DataType.FLOAT64, false), b)
                    .toType(type, false); // BLAS has no integers.
        }
        if (b.getShape().dimension() == 1) {
            return multiply(a, b.expandDims(1)).squeeze(-1);
        }
        if (a.getShape().dimension() == 1) {
            return multiply(a.expandDims(0), b).squeeze(-2);
        }
        NDArray x = a.toType(type, false);
        NDArray y = b.toType(type, false);
        if (x.getShape().dimension() == 2 && y.getShape().dimension() == 2) {
            return stacks(x, y);
        }
        long inner = x.size(-1);
        long columns = y.size(-1);
        if (y.getShape().dimension() == 2) {
            return stacks(Rearranging.flatten(x, 0, -2), y)
                    .reshape(x.getShape().slice(0, -1).add(columns));
        }
        long rows = x.size(-2);
        Shape batch =
                Elementwise.broadcast(
                        "matMul", x.getShape().slice(0, -2), y.getShape().slice(0, -2));
        NDArray xs = x.broadcast(batch.add(rows, inner)).reshape(batch.size(), rows, inner);
        NDArray ys = y.broadcast(batch.add(inner, columns)).reshape(batch.size(), inner, columns);
        return stacks(xs, ys).reshape(batch.add(rows, columns));
    }

    private static NDArray stacks(NDArray x, NDArray y) {
        Shape shape = x.getShape().slice(0, -1).add(y.size(-1));
        return x.size(-1) == 0
                ? x.getManager().zeros(shape, x.getDataType())
                : Dispatch.apply("matmul", shape, x.getDataType(), Map.of(), x, y);
    }
}
