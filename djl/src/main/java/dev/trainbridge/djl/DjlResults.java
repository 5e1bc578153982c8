package dev.trainbridge.djl;

import ai.djl.training.Trainer;
import ai.djl.training.listener.EarlyStoppingListener;
import ai.djl.training.listener.EpochTrainingListener;
import ai.djl.training.listener.EvaluatorTrainingListener;
import dev.trainbridge.internal.fit.Results;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/** What DJL's listeners have reported of each epoch. */
final class DjlResults implements Results {
    private final Trainer trainer;
    private final Accumulators accumulators;
    private final List<Map<?, ?>> epochs = new ArrayList<>();
    private Map<String, Float> latest;
    private boolean hasPartialTotals; // This epoch's lack the batches before a checkpoint.

    DjlResults(Trainer trainer) {
        this.trainer = trainer;
        accumulators = new Accumulators(trainer.getEvaluators());
    }

    @Override
    public int size() {
        return epochs.size();
    }

    @Override
    public void add(Runnable listeners) {
        try {
            listeners.run();
        } finally {
            latest = new HashMap<>(trainer.getTrainingResult().getEvaluations());
            epochs.add(new HashMap<>(latest));
            if (hasPartialTotals) {
                latest.remove("train_loss");
            }
            hasPartialTotals = false;
        }
    }

    @Override
    public Map<String, Float> latest() {
        return latest;
    }

    @Override
    public Map<String, ?> position() {
        return Map.of(
                "history",
                epochs,
                "totals",
                accumulators.save(),
                "partial_totals",
                hasPartialTotals);
    }

    @Override
    public Optional<String> restore(Map<?, ?> position, long unlike, Epoch underWay) {
        ((List<?>) position.get("history")).forEach(epoch -> epochs.add((Map<?, ?>) epoch));
        // A trainer that goes on with its own run has heard some of these epochs already.
        for (int epoch = trainer.getTrainingResult().getEpoch(); epoch < epochs.size(); epoch++) {
            replay(epochs.get(epoch), epoch < unlike);
        }
        accumulators.clear();
        if (underWay == Epoch.BEGINS || (Long) position.get("batch") == 0) {
            return Optional.empty();
        }
        if (underWay != Epoch.GOES_ON || !(position.get("totals") instanceof Map<?, ?> totals)) {
            hasPartialTotals = true;
            return Optional.empty();
        }
        hasPartialTotals = Boolean.TRUE.equals(position.get("partial_totals"));
        List<String> lost = accumulators.restore(totals);
        return lost.isEmpty()
                ? Optional.empty()
                : Optional.of(
                        "it stopped inside an epoch, whose totals cannot be given back to "
                                + lost
                                + " (keep them as numbers, in maps by the accumulator's key)");
    }

    /** These listeners' state follows from the results. Others must not hear an epoch twice. */
    private void replay(Map<?, ?> results, boolean isUnlike) {
        trainer.notifyListeners(
                listener -> {
                    if (listener instanceof EvaluatorTrainingListener evaluations) {
                        Map<String, Float> shown = evaluations.getLatestEvaluations();
                        results.forEach(
                                (name, value) ->
                                        shown.put((String) name, ((Number) value).floatValue()));
                    } else if (listener.getClass() == EpochTrainingListener.class
                            || listener instanceof EarlyStoppingListener && !isUnlike) {
                        listener.onEpoch(trainer);
                    }
                });
    }
}
