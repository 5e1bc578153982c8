package dev.trainbridge.internal.training;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Access;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Trace;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.loss.Loss;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.BiConsumer;

/** Runs a block, and a loss and evaluators after it, on arrays without values, to get a graph. */
final class Tracer {
    private static final System.Logger LOG = System.getLogger("dev.trainbridge");

    private final Block block;
    private final NDManager manager;
    private final List<HostArray> weights;
    private final List<Evaluator> evaluators;
    private boolean warned;
    private List<String> outputNames = List.of();

    /** What a graph is for. */
    enum Mode {
        TRAIN,
        VALIDATE,
        PREDICT
    }

    /** The first evaluator is the loss. */
    Tracer(Block block, NDManager manager, List<HostArray> weights, List<Evaluator> evaluators) {
        this.block = block;
        this.manager = manager;
        this.weights = weights;
        this.evaluators = evaluators;
    }

    /** Traces a shard of this many rows, and passes on the graph and its constants. */
    void trace(
            Mode mode,
            NDList data,
            NDList labels,
            long rows,
            BiConsumer<Map<String, ?>, List<Payload>> receiver) {
        try (Trace trace = Trace.begin(manager, weights)) {
            NDList inputs = symbols(trace, data, rows);
            NDList targets = symbols(trace, labels, rows);
            NDList predictions = forward(mode, inputs);
            List<Integer> outputs = new ArrayList<>();
            if (mode == Mode.PREDICT) {
                outputNames = predictions.stream().map(NDArray::getName).toList();
                predictions.forEach(prediction -> outputs.add(trace.nodeOf(prediction)));
            } else {
                List<Score> scores = new ArrayList<>();
                NDArray loss = scalarLoss(targets, predictions);
                scores.add(weigh(trace, loss, rows, formOf(trace, loss, mode, data, labels, rows)));
                evaluators.stream()
                        .skip(1)
                        .forEach(
                                evaluator ->
                                        scores.add(
                                                Access.ledgerOf(evaluator)
                                                        .score(targets, predictions)));
                for (Score score : scores) {
                    outputs.add(trace.nodeOf(score.sum()));
                    outputs.add(score.weight() == null ? null : trace.nodeOf(score.weight()));
                }
            }
            receiver.accept(trace.describe(outputs), trace.constants());
        }
    }

    /** Returns the names that the block gave its predictions. */
    List<String> outputNames() {
        return outputNames;
    }

    private NDList forward(Mode mode, NDList inputs) {
        return block.forward(new ParameterStore(manager, false), inputs, mode == Mode.TRAIN);
    }

    private NDArray scalarLoss(NDList labels, NDList predictions) {
        NDArray loss = evaluators.get(0).evaluate(labels, predictions);
        // DJL's backward pass sums a loss that is not a scalar.
        return loss.getShape().isScalar() ? loss : loss.sum();
    }

    private LossForm formOf(
            Trace trace, NDArray loss, Mode mode, NDList data, NDList labels, long rows) {
        if (evaluators.get(0).getClass().getPackage() == Loss.class.getPackage()) {
            return LossForm.MEAN;
        }
        LossForm form;
        int node = trace.nodeOf(loss);
        try (Trace doubled = Trace.begin(manager, weights)) {
            NDList inputs = symbols(doubled, data, 2 * rows);
            NDList targets = symbols(doubled, labels, 2 * rows);
            doubled.nodeOf(scalarLoss(targets, forward(mode, inputs)));
            form = LossForm.of(trace.nodes(), doubled.nodes(), node);
        } catch (DataException e) {
            form = LossForm.INSEPARABLE; // It is written for one number of rows.
        }
        if (form == LossForm.INSEPARABLE && !warned) {
            warned = true;
            LOG.log(
                    System.Logger.Level.WARNING,
                    "The loss {0} is not a mean over rows, a sum over rows, or one such sum divided"
                        + " by another. Its values on the devices are averaged by rows, so several"
                        + " devices will not give exactly the update of one.",
                    evaluators.get(0).getName());
        }
        return form;
    }

    private static Score weigh(Trace trace, NDArray loss, long rows, LossForm form) {
        return switch (form) {
            case SUM -> new Score(loss, null);
            case RATIO -> new Score(trace.operandOf(loss, 0), trace.operandOf(loss, 1));
            default -> new Score(loss.mul(rows), rows);
        };
    }

    private static NDList symbols(Trace trace, NDList arrays, long rows) {
        return new NDList(
                arrays.stream()
                        .map(
                                array ->
                                        trace.inputLike(
                                                array, Shape.update(array.getShape(), 0, rows)))
                        .toList());
    }
}
