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

/** How the library reads what public classes in other packages keep to themselves. */
public final class Access {
    private static volatile Function<Optimizer, UpdateRule> rules;
    private static volatile Function<Evaluator, Ledger> ledgers;

    private static volatile Function<NDIndex, Index> indices;

    private static volatile Function<Trainer, RunLog> logs;

    private static volatile Function<Hyperparameter<?>, Dimension> dimensions;

    private static volatile Function<DefaultTrainingConfig, Map<String, Object>> options;
    private static volatile Shareable sharing;

    private Access() {}

    /** Called as {@link Optimizer} loads. */
    public static void toRules(Function<Optimizer, UpdateRule> reader) {
        rules = reader;
    }

    /** Called as {@link Evaluator} loads. */
    public static void toLedgers(Function<Evaluator, Ledger> reader) {
        ledgers = reader;
    }

    public static UpdateRule ruleOf(Optimizer optimizer) {
        return rules.apply(optimizer);
    }

    public static Ledger ledgerOf(Evaluator evaluator) {
        return ledgers.apply(evaluator);
    }

    /** Called as {@link NDIndex} loads. */
    public static void toIndices(Function<NDIndex, Index> reader) {
        indices = reader;
    }

    public static Index entriesOf(NDIndex index) {
        return indices.apply(index);
    }

    /** Called as {@link Trainer} loads. */
    public static void toLogs(Function<Trainer, RunLog> reader) {
        logs = reader;
    }

    public static RunLog logOf(Trainer trainer) {
        return logs.apply(trainer);
    }

    /** Called as {@link Hyperparameter} loads. */
    public static void toDimensions(Function<Hyperparameter<?>, Dimension> reader) {
        dimensions = reader;
    }

    public static Dimension dimensionOf(Hyperparameter<?> hyperparameter) {
        return dimensions.apply(hyperparameter);
    }

    /** Called as {@link RandomAccessDataset} loads. */
    public static void toSharing(Shareable way) {
        sharing = way;
    }

    public static Shareable sharing() {
        return sharing;
    }

    /** Called as {@link DefaultTrainingConfig} loads. */
    public static void toOptions(Function<DefaultTrainingConfig, Map<String, Object>> reader) {
        options = reader;
    }

    /** Returns the keyword arguments of the Python trainer, which may be changed. */
    public static Map<String, Object> optionsOf(DefaultTrainingConfig config) {
        return options.apply(config);
    }
}
