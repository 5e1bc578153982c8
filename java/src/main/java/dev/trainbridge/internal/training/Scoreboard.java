package dev.trainbridge.internal.training;

import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.internal.session.Scores;
import java.util.List;
import java.util.function.BiConsumer;

/** Credits a trainer's evaluators, which are in the order of the totals. */
record Scoreboard(List<Ledger> ledgers) implements Scores.Keeper {
    @Override
    public void addTraining(List<Total> totals) {
        credit(totals, Ledger::creditTraining);
    }

    @Override
    public void addValidation(List<Total> totals) {
        credit(totals, Ledger::creditValidation);
    }

    private void credit(List<Total> totals, BiConsumer<Ledger, Total> crediting) {
        for (int i = 0; i < totals.size(); i++) {
            if (!ledgers.get(i).isUnused()) {
                crediting.accept(ledgers.get(i), totals.get(i));
            }
        }
    }
}
