package dev.trainbridge.internal.training;

import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.internal.session.Scores;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import java.util.List;

/** Credits a trainer's evaluators, which are in the order of the totals. */
record Scoreboard(List<Ledger> ledgers) implements Scores.Keeper {
    @Override
    public void addTraining(List<Total> totals) {
        for (int i = 0; i < totals.size(); i++) {
            Ledger ledger = ledgers.get(i);
            if (!ledger.isUnused()) {
                ledger.add(EvaluatorTrainingListener.TRAIN_EPOCH, totals.get(i));
                ledger.replace(EvaluatorTrainingListener.TRAIN_ALL, totals.get(i));
                ledger.add(EvaluatorTrainingListener.TRAIN_PROGRESS, totals.get(i));
            }
        }
    }

    @Override
    public void addValidation(List<Total> totals) {
        for (int i = 0; i < ledgers.size(); i++) {
            if (!ledgers.get(i).isUnused()) {
                ledgers.get(i).add(EvaluatorTrainingListener.VALIDATE_EPOCH, totals.get(i));
            }
        }
    }
}
