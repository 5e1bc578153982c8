package dev.trainbridge.djl.array;

import static dev.trainbridge.djl.array.DjlManager.unwrap;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.ndarray.types.SparseFormat;
import ai.djl.nn.recurrent.RNN;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.ops.BatchStatistics;
import dev.trainbridge.internal.ops.BatchStatistics.Moves;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Recurrence;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.Dropout;
import dev.trainbridge.nn.norm.LayerNorm;
import java.util.function.Supplier;

/** The part of {@link DjlArrayEx} for dense, normalizing and recurrent layers, and dropout. */
abstract class Layers extends Activations {
    Layers(DjlArray array) {
        super(array);
    }

    @Override
    public NDList linear(NDArray input, NDArray weight, NDArray bias) {
        return layer(() -> Linear.linear(unwrap(input), unwrap(weight), unwrap(bias)).head());
    }

    @Override
    public NDList embedding(NDArray input, NDArray weight, SparseFormat sparse) {
        return layer(() -> Shapes.take(unwrap(weight), unwrap(input), 0));
    }

    @Override
    public NDList prelu(NDArray input, NDArray alpha) {
        dev.trainbridge.ndarray.NDArray x = unwrap(input);
        dev.trainbridge.ndarray.NDArray slopes = unwrap(alpha);
        int after = Math.max(0, x.getShape().dimension() - 2);
        return layer(
                () ->
                        NDArrays.where(
                                x.gt(0),
                                x,
                                x.mul(
                                        slopes.getShape().isScalar()
                                                ? slopes
                                                : slopes.reshape(
                                                        new dev.trainbridge.ndarray.types.Shape(-1)
                                                                .addAll(Window.all(after, 1))))));
    }

    @Override
    public NDList dropout(NDArray input, float rate, boolean training) {
        return layer(() -> Dropout.dropout(unwrap(input), rate, training).head());
    }

    @Override
    public NDList layerNorm(
            NDArray input, Shape normalizedShape, NDArray gamma, NDArray beta, float eps) {
        dev.trainbridge.ndarray.types.Shape shape = Types.ours(normalizedShape);
        return layer(
                () ->
                        LayerNorm.layerNorm(
                                        unwrap(input),
                                        shape,
                                        orFilled(gamma, shape, 1),
                                        orFilled(beta, shape, 0),
                                        eps)
                                .head());
    }

    @Override
    public NDList batchNorm(
            NDArray input,
            NDArray runningMean,
            NDArray runningVar,
            NDArray gamma,
            NDArray beta,
            int axis,
            float momentum,
            float eps,
            boolean training) {
        dev.trainbridge.ndarray.types.Shape channels = unwrap(runningMean).getShape();
        dev.trainbridge.ndarray.NDList weights =
                new dev.trainbridge.ndarray.NDList(
                        orFilled(gamma, channels, 1),
                        orFilled(beta, channels, 0),
                        unwrap(runningMean),
                        unwrap(runningVar));
        if (training) {
            weights.subNDList(2).forEach(statistic -> Variable.of(statistic).becomeStatistic());
        }
        boolean onMxnet = array.followsMxnet();
        Moves moves =
                onMxnet && Recording.isDifferentiating() ? Moves.IN_BACKWARD : Moves.IN_FORWARD;
        return layer(
                () ->
                        new BatchStatistics(axis, momentum, eps, !onMxnet)
                                .normalize(unwrap(input), weights, training, moves));
    }

    @Override
    public NDList rnn(
            NDArray input,
            NDArray state,
            NDList params,
            boolean hasBiases,
            int numLayers,
            RNN.Activation activation,
            double dropRate,
            boolean training,
            boolean bidirectional,
            boolean batchFirst) {
        String cell = activation == RNN.Activation.TANH ? "rnn_tanh" : "rnn_relu";
        return recur(
                new Recurrence(cell, numLayers, bidirectional, batchFirst, (float) dropRate),
                new NDList(input, state),
                params,
                training);
    }

    @Override
    public NDList gru(
            NDArray input,
            NDArray state,
            NDList params,
            boolean hasBiases,
            int numLayers,
            double dropRate,
            boolean training,
            boolean bidirectional,
            boolean batchFirst) {
        return recur(
                new Recurrence("gru", numLayers, bidirectional, batchFirst, (float) dropRate),
                new NDList(input, state),
                params,
                training);
    }

    @Override
    public NDList lstm(
            NDArray input,
            NDList states,
            NDList params,
            boolean hasBiases,
            int numLayers,
            double dropRate,
            boolean training,
            boolean bidirectional,
            boolean batchFirst) {
        return recur(
                new Recurrence("lstm", numLayers, bidirectional, batchFirst, (float) dropRate),
                new NDList(input).addAll(states),
                params,
                training);
    }

    final NDList layer(Supplier<dev.trainbridge.ndarray.NDArray> steps) {
        return new NDList(array.result(Elementwise.fused(steps)));
    }

    private NDList recur(Recurrence cells, NDList inputs, NDList weights, boolean training) {
        RecurrentOrder order = RecurrentOrder.of(array.engine());
        return array.results(
                Dispatch.together(
                        () ->
                                cells.run(
                                        unwrap(inputs),
                                        order.to(RecurrentOrder.PYTORCH, unwrap(weights)),
                                        training,
                                        true)));
    }

    private dev.trainbridge.ndarray.NDArray orFilled(
            NDArray weight, dev.trainbridge.ndarray.types.Shape shape, float value) {
        return weight == null
                ? array.ours()
                        .getManager()
                        .full(shape, value, Elementwise.commonType(array.ours(), value))
                : unwrap(weight);
    }
}
