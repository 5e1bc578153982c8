package dev.trainbridge.training;

import static dev.trainbridge.training.listener.EvaluatorTrainingListener.TRAIN_EPOCH;
import static dev.trainbridge.training.listener.EvaluatorTrainingListener.VALIDATE_EPOCH;

import dev.trainbridge.internal.fit.Results;
import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.internal.training.Figure;
import dev.trainbridge.internal.training.Ledger;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.listener.EarlyStoppingListener;
import dev.trainbridge.training.listener.EpochTrainingListener;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;

/** The evaluators' totals in each epoch of a run, from which its listeners can be set up again. */
final class History implements Results {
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

    History(Trainer trainer) {
        this.trainer = trainer;
        clearTotals();
    }

    @Override
    public int size() {
        return epochs.size();
    }

    @Override
    public Map<String, ?> position() {
        return Map.of("history", epochs, "totals", totals(TRAIN_EPOCH));
    }

    @Override
    public void add(Runnable listeners) {
        epochs.add(STAGES.stream().map(this::totals).toList());
        try {
            listeners.run();
        } finally {
            clearTotals();
        }
    }

    @Override
    public Map<String, Float> latest() {
        return results((List<?>) epochs.get(epochs.size() - 1));
    }

    @Override
    public Optional<String> restore(Map<?, ?> position, long unlike, Epoch underWay) {
        epochs.addAll((List<?>) position.get("history"));
        // A trainer that goes on with its own run has heard some of these epochs already.
        for (int epoch = trainer.log().epochs(); epoch < epochs.size(); epoch++) {
            replay((List<?>) epochs.get(epoch), epoch < unlike);
        }
        clearTotals();
        if (underWay == Epoch.GOES_ON) {
            setTotals(TRAIN_EPOCH, position.get("totals"));
        }
        return Optional.empty();
    }

    private void clearTotals() {
        trainer.getEvaluators().forEach(evaluator -> STAGES.forEach(evaluator::addAccumulator));
    }

    private void replay(List<?> epoch, boolean isUnlike) {
        for (int stage = 0; stage < STAGES.size(); stage++) {
            setTotals(STAGES.get(stage), epoch.get(stage));
        }
        trainer.log().noteEpoch();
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
                float value = figureOf(evaluator, epoch.get(stage)).value();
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
            Ledger ledger = Access.LEDGER.of(evaluator);
            Figure figure =
                    ledger.isUnused()
                            ? Figure.of(new Total(evaluator.getAccumulator(stage), 1))
                            : ledger.figure(stage);
            totals.put(evaluator.getName(), figure.plain());
        }
        return totals;
    }

    private void setTotals(String stage, Object totals) {
        for (Evaluator evaluator : trainer.getEvaluators()) {
            if (!Access.LEDGER.of(evaluator).isUnused()) {
                Access.LEDGER.of(evaluator).replace(stage, figureOf(evaluator, totals));
            }
        }
    }

    private static Figure figureOf(Evaluator evaluator, Object totals) {
        return ((Map<?, ?>) totals).get(evaluator.getName()) instanceof List<?> plain
                ? Figure.of(plain)
                : Figure.NONE;
    }
}
