package dev.trainbridge.training;

import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Functions;
import dev.trainbridge.internal.ops.Recurrence;
import dev.trainbridge.internal.ops.Reductions;
import dev.trainbridge.internal.ops.Shapes;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.convolutional.Conv1d;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.BatchNorm;
import dev.trainbridge.nn.norm.LayerNorm;
import dev.trainbridge.nn.pooling.Pool;
import dev.trainbridge.nn.recurrent.GRU;
import dev.trainbridge.nn.recurrent.LSTM;
import dev.trainbridge.training.loss.Loss;
import java.util.List;
import java.util.Random;
import java.util.function.BiFunction;
import java.util.stream.Stream;

/** Random chains of every operation give on several devices the values and gradients of one. */
class SplitTest {
    private static final int[] ROWS = {3, 4, 6, 7};

    /** Each takes an array of three axes, and a choice of one. */
    private static final List<BiFunction<NDArray, Integer, NDArray>> OPERATIONS =
            Stream.of(elementwise(), alongAxes(), shapes(), layers(), forDjl())
                    .flatMap(List::stream)
                    .toList();

    private static List<BiFunction<NDArray, Integer, NDArray>> elementwise() {
        return List.of(
                (x, a) -> x.add(like(x)).sub(like(x.sum(new int[] {a}, true))).mul(0.5),
                (x, a) -> x.mul(x.mean(new int[] {a}, true)).div(x.square().add(1)),
                (x, a) -> x.abs().add(1).pow(x.tanh()).mod(50).add(1).log().sqrt(),
                (x, a) -> x.sin().add(x.cos()).add(x.erf().tan()).neg().exp(),
                (x, a) -> Activation.relu(x).add(Activation.sigmoid(x)).add(Activation.softPlus(x)),
                (x, a) -> x.add(x.floor()).sub(x.ceil()).add(x.sign()).add(x.stopGradient()),
                (x, a) ->
                        NDArrays.where(x.gt(like(x)), x, like(x))
                                .add(x.lt(0))
                                .add(x.gte(1))
                                .add(x.lte(1).neq(x.eq(0))),
                (x, a) ->
                        x.toType(DataType.FLOAT64, false)
                                .sum()
                                .div(x.size())
                                .toType(DataType.FLOAT32, false)
                                .add(x),
                (x, a) -> x.mean().add(1).sub(x.square().mean()).neg().mul(like(x)),
                (x, a) -> like(x).mean().mul(x.mean()).sub(like(x).max()).add(x));
    }

    private static List<BiFunction<NDArray, Integer, NDArray>> alongAxes() {
        return List.of(
                (x, a) -> x.sum(new int[] {a}).expandDims(0),
                (x, a) -> x.max(new int[] {a}, true).add(x.min(new int[] {a}, true)).add(x),
                (x, a) -> x.tanh().prod(new int[] {a}, true).add(x),
                (x, a) -> x.cumSum(a),
                (x, a) -> x.softmax(a).add(x.logSoftmax(a)),
                (x, a) -> x.add(distinct(x).argMax(a).expandDims(a)),
                (x, a) -> distinct(x).sort(a).add(distinct(x).argSort(a, false)),
                (x, a) -> distinct(x).topK(1, a).head().add(x),
                (x, a) -> x.gather(indices(x, x.getShape(), x.size(a)), a),
                (x, a) -> x.normalize(2, a),
                (x, a) -> x.sequenceMask(indices(x, new Shape(x.size(0)), 4).add(1), 0.5f),
                (x, a) ->
                        Reductions.pick(
                                        x,
                                        indices(x, Shapes.without(x.getShape(), a), x.size(a)),
                                        a)
                                .expandDims(a)
                                .add(x),
                (x, a) ->
                        Loss.softmaxCrossEntropyLoss()
                                .evaluate(
                                        new NDList(indices(x, x.getShape().slice(0, 2), x.size(2))),
                                        new NDList(x))
                                .mul(x));
    }

    private static List<BiFunction<NDArray, Integer, NDArray>> shapes() {
        return List.of(
                (x, a) -> x.swapAxes(a, (a + 1) % 3),
                (x, a) -> x.reshape(-1, 1, x.size(a)),
                (x, a) -> x.reshape(x.size(a), -1, 1),
                (x, a) -> x.flatten().cumSum(0).div(x.size()).reshape(x.getShape()),
                (x, a) -> x.broadcast(new Shape(2).addAll(x.getShape())).sum(new int[] {a + 1}),
                (x, a) -> x.concat(like(x), a).flip(a),
                (x, a) -> x.stack(x.sin(), a).mean(new int[] {3}),
                (x, a) -> Shapes.narrow(x, a, x.size(a) / 2, x.size(a)),
                (x, a) -> x.repeat(a, 2),
                (x, a) -> x.take(indices(x, x.getShape(), x.size())),
                (x, a) -> like(x).flatten().get(distinct(x).argMax(a)).expandDims(a).mul(x),
                (x, a) -> x.pad(new Shape(a, 0, 0, 1, a / 2, 0), 0.5));
    }

    private static List<BiFunction<NDArray, Integer, NDArray>> layers() {
        return List.of(
                (x, a) -> x.matMul(x.swapAxes(1, 2)).div(x.size(2)),
                (x, a) -> x.matMul(Rig.normal(x.getManager(), x.size(2), 3)),
                (x, a) ->
                        Rig.normal(x.getManager(), 2, x.size(a))
                                .matMul(x.swapAxes(0, a).reshape(x.size(a), -1))
                                .expandDims(2),
                (x, a) -> Linear.linear(x, Rig.normal(x.getManager(), 3, x.size(2))).head(),
                (x, a) -> Conv1d.conv1d(x, Rig.normal(x.getManager(), 2, x.size(1), 1)).head(),
                (x, a) -> Pool.avgPool1d(x, new Shape(2), new Shape(1), new Shape(1), false, true),
                (x, a) -> through(LayerNorm.builder().optEpsilon(0.1f).build(), x),
                (x, a) -> through(BatchNorm.builder().build(), x),
                (x, a) ->
                        through(
                                LSTM.builder()
                                        .setStateSize(2)
                                        .setNumLayers(1)
                                        .optBatchFirst(a > 0)
                                        .build(),
                                x),
                (x, a) ->
                        through(
                                GRU.builder()
                                        .setStateSize(2)
                                        .setNumLayers(1)
                                        .optBatchFirst(a > 0)
                                        .optBidirectional(true)
                                        .build(),
                                x));
    }

    private static List<BiFunction<NDArray, Integer, NDArray>> forDjl() {
        Window window =
                new Window(
                        new Shape(2),
                        new Shape(2),
                        new Shape(0),
                        new Shape(1),
                        Window.Rounding.DOWN,
                        false);
        return List.of(
                (x, a) ->
                        Stream.of(
                                        "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh",
                                        "erfinv")
                                .map(name -> Elementwise.real(name, x.tanh().div(2)))
                                .reduce(NDArray::add)
                                .orElseThrow(),
                (x, a) -> Elementwise.real("lgamma", Elementwise.real("acosh", x.abs().add(2))),
                (x, a) ->
                        Functions.inverse(
                                x.matMul(x.swapAxes(1, 2))
                                        .tanh()
                                        .div(x.size(1) + 1)
                                        .add(x.getManager().eye((int) x.size(1)))),
                (x, a) -> Functions.cumProd(x.tanh(), a),
                (x, a) ->
                        window.spread(
                                x,
                                Rig.normal(x.getManager(), x.size(1), 2, 2),
                                null,
                                1,
                                new Shape(a % 2)),
                (x, a) ->
                        new Recurrence(a == 1 ? "rnn_relu" : "rnn_tanh", 1, false, a > 0, 0)
                                .run(
                                        new NDList(x),
                                        new NDList(
                                                Rig.normal(x.getManager(), 2, x.size(2)),
                                                Rig.normal(x.getManager(), 2, 2)),
                                        true,
                                        false)
                                .head());
    }

    private static NDArray like(NDArray x) {
        return Rig.normal(x.getManager(), x.getShape().getShape());
    }

    /** Ties would let rounding decide an order. */
    private static NDArray distinct(NDArray x) {
        return x.add(like(x));
    }

    private static NDArray indices(NDArray x, Shape shape, long bound) {
        return x.getManager()
                .create(new Random(bound).longs(shape.size(), 0, bound).toArray(), shape);
    }

    private static NDArray through(Block block, NDArray x) {
        block.setInitializer(
                (manager, shape, type) -> Rig.normal(manager, shape.getShape()),
                Parameter.Type.WEIGHT);
        block.initialize(x.getManager(), DataType.FLOAT32, x.getShape());
        return block.forward(new ParameterStore(), new NDList(x), false).head();
    }

    /** Returns the chain's result, and the gradients of the input and of the weights before it. */
    private static NDList run(Rig rig, int first, long seed) {
        Random random = new Random(seed);
        // Other axes often have the size of the rows, which must not mislead.
        NDArray x = Rig.normal(rig.manager, ROWS[random.nextInt(4)], 2 + random.nextInt(3), 4);
        x.setRequiresGradient(true);
        try (GradientCollector collector = rig.trainer.newGradientCollector()) {
            collector.zeroGradients();
            NDArray y = rig.trainer.forward(new NDList(x)).head();
            y = seed % 2 == 0 ? y : y.swapAxes(0, 1 + random.nextInt(2));
            y = OPERATIONS.get(first).apply(y, (int) (seed % 3));
            y = OPERATIONS.get(random.nextInt(OPERATIONS.size())).apply(y, random.nextInt(3));
            collector.backward(y.mul(like(y)).mean());
            return new NDList(
                    y,
                    x.getGradient().duplicate(),
                    rig.model
                            .getBlock()
                            .getParameters()
                            .valueAt(0)
                            .getArray()
                            .getGradient()
                            .duplicate());
        }
    }

    @OnBothEngines
    void everyOperationGivesTheUnsplitValuesAndGradients(String engine) {
        try (Rig one =
                        new Rig(
                                engine,
                                Linear.builder().setUnits(4).build(),
                                Rig.config(Loss.l2Loss(), 1));
                Rig three =
                        new Rig(
                                engine,
                                Linear.builder().setUnits(4).build(),
                                Rig.config(Loss.l2Loss(), 3))) {
            for (int seed = 0; seed < Integer.getInteger("chains", 6) * OPERATIONS.size(); seed++) {
                int first = seed / 6 % OPERATIONS.size();
                NDList expected = run(one, first, seed);
                NDList actual = run(three, first, seed);
                for (int i = 0; i < expected.size(); i++) {
                    assertTrue(
                            actual.get(i).allClose(expected.get(i), 1e-3, 1e-4, false),
                            "seed "
                                    + seed
                                    + ", operation "
                                    + first
                                    + ", result "
                                    + i
                                    + ": "
                                    + expected.get(i)
                                    + actual.get(i));
                }
            }
        }
    }
}
