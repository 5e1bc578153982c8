package dev.trainbridge.internal.training;

import dev.trainbridge.internal.Access;
import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import java.util.Arrays;
import java.util.List;

/**
 * Credits a trainer's evaluators. The totals of training come back with the step, so that the
 * devices are read once; only an evaluator that is asked before then costs a second read.
 */
public final class Scoreboard {
    private final List<Ledger> ledgers;
    private final Total[] credited;
    private boolean unread;

    /** The evaluators are in the order of the totals that will come. */
    Scoreboard(List<Evaluator> evaluators, Runnable catchUp) {
        ledgers = evaluators.stream().map(Access::ledgerOf).toList();
        ledgers.forEach(ledger -> ledger.setCatchUp(catchUp));
        credited = new Total[ledgers.size()];
        endStep();
    }

    void batchTrained() {
        unread = true;
    }

    boolean hasUnread() {
        return unread;
    }

    /** Takes the totals of the pending step so far, and credits what is new in them. */
    void creditTraining(List<Total> totals) {
        for (int i = 0; unread && i < totals.size(); i++) {
            Total total = totals.get(i);
            Total fresh = total.plus(credited[i], -1);
            credited[i] = total;
            if (ledgers.get(i).isUnused()) {
                continue;
            }
            ledgers.get(i).add(EvaluatorTrainingListener.TRAIN_EPOCH, fresh);
            ledgers.get(i).replace(EvaluatorTrainingListener.TRAIN_ALL, fresh);
            ledgers.get(i).add(EvaluatorTrainingListener.TRAIN_PROGRESS, fresh);
        }
        unread = false;
    }

    void creditValidation(List<Total> totals) {
        for (int i = 0; i < ledgers.size(); i++) {
            if (!ledgers.get(i).isUnused()) {
                ledgers.get(i).add(EvaluatorTrainingListener.VALIDATE_EPOCH, totals.get(i));
            }
        }
    }

    /** The devices' totals begin again from nothing. */
    void endStep() {
        unread = false;
        Arrays.fill(credited, Total.NONE);
    }
}
