package dev.trainbridge.internal.training;

import dev.trainbridge.internal.data.Shareable;
import dev.trainbridge.internal.ops.Index;
import dev.trainbridge.internal.search.Dimension;
import dev.trainbridge.ndarray.index.NDIndex;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.hyperparameter.param.Hyperparameter;
import dev.trainbridge.training.optimizer.Optimizer;
import java.util.Map;
import java.util.function.Function;

/**
 * The one back door: how the library reads what a public class in another package keeps to itself.
 * That class grants its own as it loads, and so before there is an instance to ask about.
 *
 * @param <O> the public class
 * @param <P> what it keeps
 */
public final class Access<O, P> {
    public static final Access<NDIndex, Index> ENTRIES = new Access<>();
    public static final Access<Optimizer, UpdateRule> RULE = new Access<>();
    public static final Access<Evaluator, Ledger> LEDGER = new Access<>();
    public static final Access<Trainer, RunLog> LOG = new Access<>();
    public static final Access<Hyperparameter<?>, Dimension> DIMENSION = new Access<>();
    public static final Access<RandomAccessDataset, Shareable> RECORDS = new Access<>();

    /** The keyword arguments of the Python trainer, which may be changed. */
    public static final Access<DefaultTrainingConfig, Map<String, Object>> OPTIONS = new Access<>();

    private volatile Function<O, P> reader;

    private Access() {}

    public void grant(Function<O, P> reader) {
        this.reader = reader;
    }

    public P of(O owner) {
        return reader.apply(owner);
    }
}
