package dev.trainbridge.djl.array;

import static dev.trainbridge.djl.array.DjlManager.unwrap;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.index.NDArrayIndexer;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.ndarray.types.SparseFormat;
import ai.djl.nn.recurrent.RNN;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.ops.BatchStatistics;
import dev.trainbridge.internal.ops.BatchStatistics.Moves;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Functions;
import dev.trainbridge.internal.ops.Recurrence;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.internal.ops.Window.Rounding;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.Dropout;
import dev.trainbridge.nn.norm.LayerNorm;
import java.util.function.Supplier;
import java.util.stream.IntStream;

/** The operations that DJL keeps for its own blocks, optimizers and transforms. */
final class Layers extends ImageOperations {
    Layers(DjlArray array) {
        super(array);
    }

    @Override
    public NDArray rdiv(Number n) {
        return array.map(x -> NDArrays.div(n, x));
    }

    @Override
    public NDArray rsub(Number n) {
        return array.map(x -> NDArrays.sub(n, x));
    }

    @Override
    public NDArray rdivi(NDArray b) {
        return array.change(x -> unwrap(b).div(x));
    }

    @Override
    public NDArray rmodi(NDArray b) {
        return array.change(x -> unwrap(b).mod(x));
    }

    @Override
    public NDArray rpowi(Number n) {
        return array.change(x -> NDArrays.pow(n, x));
    }

    @Override
    public NDArray relu() {
        return array.map(Activation::relu);
    }

    @Override
    public NDArray sigmoid() {
        return array.map(Activation::sigmoid);
    }

    @Override
    public NDArray tanh() {
        return array.tanh();
    }

    @Override
    public NDArray softPlus() {
        return array.map(Activation::softPlus);
    }

    @Override
    public NDArray softSign() {
        return array.map(Activation::softSign);
    }

    @Override
    public NDArray leakyRelu(float alpha) {
        return array.map(x -> Activation.leakyRelu(x, alpha));
    }

    @Override
    public NDArray elu(float alpha) {
        return array.map(x -> Activation.elu(x, alpha));
    }

    @Override
    public NDArray selu() {
        return array.map(Activation::selu);
    }

    @Override
    public NDArray gelu() {
        return array.map(Activation::gelu);
    }

    @Override
    public NDArray mish() {
        return array.map(Activation::mish);
    }

    @Override
    public NDArray maxPool(Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return array.map(x -> pool(kernelShape, stride, padding, ceilMode, false).pool(x, false));
    }

    @Override
    public NDArray avgPool(
            Shape kernelShape,
            Shape stride,
            Shape padding,
            boolean ceilMode,
            boolean countIncludePad) {
        return array.map(
                x -> pool(kernelShape, stride, padding, ceilMode, countIncludePad).pool(x, true));
    }

    @Override
    public NDArray lpPool(
            float normType, Shape kernelShape, Shape stride, Shape padding, boolean ceilMode) {
        return array.map(
                x -> pool(kernelShape, stride, padding, ceilMode, true).powerPool(x, normType));
    }

    @Override
    public NDArray globalMaxPool() {
        // A pool gives a tie's gradient to one element. MXNet's max would give it to each.
        Shape all = array.getShape().slice(spatialAxes()[0]);
        return array.map(
                x ->
                        pool(all, all, null, false, false)
                                .pool(x, false)
                                .reshape(x.getShape().slice(0, 2)));
    }

    @Override
    public NDArray globalAvgPool() {
        return array.map(x -> x.mean(spatialAxes()));
    }

    @Override
    public NDArray globalLpPool(float normType) {
        return array.map(x -> Functions.root(x.pow(normType).sum(spatialAxes()), normType));
    }

    @Override
    public NDList convolution(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape dilation,
            int groups) {
        return layer(
                () ->
                        sliding(weight, stride, padding, dilation)
                                .convolve(unwrap(input), unwrap(weight), unwrap(bias), groups));
    }

    @Override
    public NDList deconvolution(
            NDArray input,
            NDArray weight,
            NDArray bias,
            Shape stride,
            Shape padding,
            Shape outPadding,
            Shape dilation,
            int groups) {
        Window window = sliding(weight, stride, padding, dilation);
        dev.trainbridge.ndarray.types.Shape extra =
                sizes(outPadding, window.kernel().dimension(), 0);
        return layer(
                () ->
                        window.spread(
                                unwrap(input),
                                channelsFirst(unwrap(weight), input.size(1), groups),
                                unwrap(bias),
                                groups,
                                extra));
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

    @Override
    public NDArrayIndexer getIndexer(NDManager manager) {
        return new Indexer(manager);
    }

    @Override
    public NDArray where(NDArray condition, NDArray other) {
        dev.trainbridge.ndarray.NDArray given = unwrap(condition);
        dev.trainbridge.ndarray.types.Shape shape =
                Elementwise.broadcast("where", array.ours().getShape(), unwrap(other).getShape());
        // On MXNet a vector chooses whole rows. PyTorch takes one only beside another vector.
        boolean byRows =
                given.getShape().dimension() == 1
                        && (array.followsMxnet() || !condition.shapeEquals(array))
                        && shape.dimension() > 1
                        && given.size() == shape.head();
        return array.map(
                x ->
                        NDArrays.where(
                                byRows
                                        ? given.reshape(
                                                dev.trainbridge.ndarray.types.Shape.update(
                                                        Window.all(shape.dimension(), 1),
                                                        0,
                                                        given.size()))
                                        : given,
                                x,
                                array.operand(other)));
    }

    @Override
    public NDArray stack(NDList arrays, int axis) {
        dev.trainbridge.ndarray.NDList all = with(arrays);
        boolean alike =
                all.stream().allMatch(each -> each.getDataType() == all.head().getDataType());
        boolean areOnHost = all.stream().allMatch(each -> HostArray.of(each).isOnHost());
        if (axis == 0 && alike && areOnHost && !Dispatch.isDeferred()) {
            return array.result(Copies.stack(all, all.getManager()), typeWith(arrays, all.head()));
        }
        dev.trainbridge.ndarray.NDArray stacked = NDArrays.stack(all, axis);
        return array.result(stacked, typeWith(arrays, stacked));
    }

    @Override
    public NDArray concat(NDList arrays, int axis) {
        dev.trainbridge.ndarray.NDArray joined = NDArrays.concat(with(arrays), axis);
        return array.result(joined, typeWith(arrays, joined));
    }

    @Override
    public void adadeltaUpdate(
            NDList inputs,
            NDList weights,
            float weightDecay,
            float rescaleGrad,
            float clipGrad,
            float rho,
            float epsilon) {
        Updates.adadelta(inputs, weights, weightDecay, rescaleGrad, clipGrad, rho, epsilon);
    }

    @Override
    public void adagradUpdate(
            NDList inputs,
            NDList weights,
            float learningRate,
            float weightDecay,
            float rescaleGrad,
            float clipGrad,
            float epsilon) {
        Updates.adagrad(inputs, weights, learningRate, weightDecay, rescaleGrad, clipGrad, epsilon);
    }

    @Override
    public void adamUpdate(
            NDList inputs,
            NDList weights,
            float learningRate,
            float learningRateBiasCorrection,
            float weightDecay,
            float rescaleGrad,
            float clipGrad,
            float beta1,
            float beta2,
            float epsilon,
            boolean lazyUpdate,
            boolean adamw) {
        Updates.adam(
                inputs,
                weights,
                learningRate,
                learningRateBiasCorrection,
                weightDecay,
                rescaleGrad,
                clipGrad,
                beta1,
                beta2,
                epsilon,
                lazyUpdate,
                adamw);
    }

    @Override
    public void nagUpdate(
            NDList inputs,
            NDList weights,
            float learningRate,
            float weightDecay,
            float rescaleGrad,
            float clipGrad,
            float momentum) {
        Updates.nag(inputs, weights, learningRate, weightDecay, rescaleGrad, clipGrad, momentum);
    }

    @Override
    public void rmspropUpdate(
            NDList inputs,
            NDList weights,
            float learningRate,
            float weightDecay,
            float rescaleGrad,
            float clipGrad,
            float rho,
            float momentum,
            float epsilon,
            boolean centered) {
        Updates.rmsprop(
                inputs,
                weights,
                learningRate,
                weightDecay,
                rescaleGrad,
                clipGrad,
                rho,
                momentum,
                epsilon,
                centered);
    }

    @Override
    public void sgdUpdate(
            NDList inputs,
            NDList weights,
            float learningRate,
            float weightDecay,
            float rescaleGrad,
            float clipGrad,
            float momentum,
            boolean lazyUpdate) {
        Updates.sgd(
                inputs,
                weights,
                learningRate,
                weightDecay,
                rescaleGrad,
                clipGrad,
                momentum,
                lazyUpdate);
    }

    private NDList layer(Supplier<dev.trainbridge.ndarray.NDArray> steps) {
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

    private dev.trainbridge.ndarray.NDList with(NDList others) {
        return new dev.trainbridge.ndarray.NDList(array.ours()).addAll(unwrap(others));
    }

    private DataType typeWith(NDList others, dev.trainbridge.ndarray.NDArray joined) {
        return others.stream().allMatch(other -> other.getDataType() == array.getDataType())
                ? array.getDataType()
                : Types.djls(joined.getDataType());
    }

    private dev.trainbridge.ndarray.NDArray orFilled(
            NDArray weight, dev.trainbridge.ndarray.types.Shape shape, float value) {
        return weight == null
                ? array.ours()
                        .getManager()
                        .full(shape, value, Elementwise.commonType(array.ours(), value))
                : unwrap(weight);
    }

    private int[] spatialAxes() {
        int rank = array.getShape().dimension();
        Settings.check(
                rank > 2,
                "A global pool was given an input of shape "
                        + array.getShape()
                        + ". Give it rows, channels and at least one more axis.");
        return IntStream.range(2, rank).toArray();
    }

    /**
     * DJL's blocks make a weight of shape (filters, channels / groups, kernel), which its one
     * engine with this operation reads as (channels, filters / groups, kernel). Where both readings
     * fit, so do we.
     */
    private static dev.trainbridge.ndarray.NDArray channelsFirst(
            dev.trainbridge.ndarray.NDArray weight, long channels, int groups) {
        if (weight.size(0) == channels
                || weight.size(1) * groups != channels
                || weight.size(0) % groups != 0) {
            return weight;
        }
        dev.trainbridge.ndarray.types.Shape kernel = weight.getShape().slice(2);
        return weight.reshape(groups, weight.size(0) / groups, weight.size(1), -1)
                .swapAxes(1, 2)
                .reshape(new dev.trainbridge.ndarray.types.Shape(channels, -1).addAll(kernel));
    }

    private static Window sliding(NDArray weight, Shape stride, Shape padding, Shape dilation) {
        int axes = weight.getShape().dimension() - 2;
        Settings.check(
                axes >= 1 && axes <= 3,
                "A convolution's weight has the shape "
                        + weight.getShape()
                        + ". Give it 3 to 5 axes.");
        return new Window(
                        unwrap(weight).getShape().slice(2),
                        sizes(stride, axes, 1),
                        sizes(padding, axes, 0),
                        sizes(dilation, axes, 1),
                        Rounding.DOWN,
                        false)
                .over(axes);
    }

    private Window pool(
            Shape kernel, Shape stride, Shape padding, boolean ceil, boolean countPadding) {
        Rounding up = array.followsMxnet() ? Rounding.UP_PAST_THE_END : Rounding.UP;
        int axes = kernel.dimension();
        return new Window(
                        Types.ours(kernel),
                        sizes(stride, axes, 1),
                        sizes(padding, axes, 0),
                        Window.all(axes, 1),
                        ceil ? up : Rounding.DOWN,
                        countPadding)
                .over(axes);
    }

    private static dev.trainbridge.ndarray.types.Shape sizes(
            Shape given, int axes, long otherwise) {
        return given == null ? Window.all(axes, otherwise) : Types.ours(given);
    }
}
