package dev.trainbridge.internal.training;

import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.optimizer.Optimizer;
import java.util.function.Function;

/** How the trainer reads what public classes in other packages keep to themselves. */
public final class Access {
    private static volatile Function<Optimizer, UpdateRule> rules;
    private static volatile Function<Evaluator, Ledger> ledgers;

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
}
