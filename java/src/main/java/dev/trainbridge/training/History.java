package dev.trainbridge.training;

import static dev.trainbridge.training.listener.EvaluatorTrainingListener.TRAIN_EPOCH;
import static dev.trainbridge.training.listener.EvaluatorTrainingListener.VALIDATE_EPOCH;

import dev.trainbridge.internal.Access;
import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.internal.training.Ledger;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.listener.EarlyStoppingListener;
import dev.trainbridge.training.listener.EpochTrainingListener;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** The evaluators' totals in each epoch of a run, from which its listeners can be set up again. */
final class History {
    private static final List<String> STAGES = List.of(TRAIN_EPOCH, VALIDATE_EPOCH);
    private static final List<String> PREFIXES = List.of("train_", "validate_");
    // Their state follows from the epochs' totals. Other listeners must not hear an epoch twice.
    private static final Set<Class<?>> REPLAYED =
            Set.of(
                    EpochTrainingListener.class,
                    EvaluatorTrainingListener.class,
                    EarlyStoppingListener.class);

    private final Trainer trainer;
    private final List<Object> epochs = new ArrayList<>();
    private long unlike; // How many of the first epochs are of other data, or of another loss.

    History(Trainer trainer) {
        this.trainer = trainer;
        clearTotals();
    }

    int size() {
        return epochs.size();
    }

    Map<String, Object> position() {
        return Map.of("history", epochs, "totals", totals(TRAIN_EPOCH), "unlike_results", unlike);
    }

    /** Results from now on cannot be compared with those so far. */
    void startANewBest() {
        unlike = epochs.size();
    }

    /** Tells whether the last results have none before them to be compared with. */
    boolean hasOneOfAKind() {
        return epochs.size() == unlike + 1;
    }

    /** Adds the epoch that is ending, and returns its results, such as validate_loss. */
    Map<String, Float> add() {
        List<Map<String, ?>> epoch = STAGES.stream().<Map<String, ?>>map(this::totals).toList();
        epochs.add(epoch);
        return results(epoch);
    }

    void restore(Map<?, ?> position, boolean hasOtherScores) {
        epochs.addAll((List<?>) position.get("history"));
        unlike = position.get("unlike_results") instanceof Long stored ? stored : 0;
        if (hasOtherScores) {
            startANewBest();
        }
        // A trainer that goes on with its own run has heard some of these epochs already.
        for (int epoch = trainer.session().epochs(); epoch < epochs.size(); epoch++) {
            replay((List<?>) epochs.get(epoch), epoch < unlike);
        }
        clearTotals();
        setTotals(TRAIN_EPOCH, position.get("totals"));
    }

    void clearTotals() {
        trainer.getEvaluators().forEach(evaluator -> STAGES.forEach(evaluator::addAccumulator));
    }

    private void replay(List<?> epoch, boolean isUnlike) {
        for (int stage = 0; stage < STAGES.size(); stage++) {
            setTotals(STAGES.get(stage), epoch.get(stage));
        }
        trainer.session().noteEpoch();
        trainer.notifyListeners(
                listener -> {
                    if (REPLAYED.contains(listener.getClass())
                            && !(isUnlike && listener instanceof EarlyStoppingListener)) {
                        listener.onEpoch(trainer);
                    }
                    // An evaluator with accumulators of its own cannot be given its totals back.
                    if (listener.getClass() == EvaluatorTrainingListener.class) {
                        ((EvaluatorTrainingListener) listener)
                                .getLatestEvaluations()
                                .putAll(results(epoch));
                    }
                });
    }

    private Map<String, Float> results(List<?> epoch) {
        Map<String, Float> results = new HashMap<>();
        for (int stage = 0; stage < STAGES.size(); stage++) {
            for (Evaluator evaluator : trainer.getEvaluators()) {
                float value = totalOf(evaluator, epoch.get(stage)).value();
                results.put(PREFIXES.get(stage) + evaluator.getName(), value);
                if (evaluator == trainer.getLoss()) {
                    results.put(PREFIXES.get(stage) + "loss", value);
                }
            }
        }
        return results;
    }

    private Map<String, ?> totals(String stage) {
        Map<String, Object> totals = new HashMap<>();
        for (Evaluator evaluator : trainer.getEvaluators()) {
            Ledger ledger = Access.ledgerOf(evaluator);
            Total total =
                    ledger.isUnused()
                            ? new Total(evaluator.getAccumulator(stage), 1)
                            : ledger.total(stage);
            totals.put(evaluator.getName(), List.of(total.sum(), total.weight()));
        }
        return totals;
    }

    private void setTotals(String stage, Object totals) {
        for (Evaluator evaluator : trainer.getEvaluators()) {
            if (!Access.ledgerOf(evaluator).isUnused()) {
                Access.ledgerOf(evaluator).replace(stage, totalOf(evaluator, totals));
            }
        }
    }

    private static Total totalOf(Evaluator evaluator, Object totals) {
        return ((Map<?, ?>) totals).get(evaluator.getName()) instanceof List<?> pair
                ? new Total((Double) pair.get(0), (Double) pair.get(1))
                : Total.NONE;
    }
}
