package dev.trainbridge.djl;

import ai.djl.training.Trainer;
import ai.djl.training.listener.EvaluatorTrainingListener;
import ai.djl.training.listener.TrainingListener;
import dev.trainbridge.internal.array.Recording;
import java.util.AbstractList;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;

/**
 * A configuration's listeners, as the trainer calls them. Evaluators run in a recording, so that
 * each costs one crossing at most, and not one for each of its operations.
 */
final class Listeners extends AbstractList<TrainingListener> {
    private final List<TrainingListener> given;
    private boolean listening;
    private Consumer<Map<String, Float>> log;
    private volatile Recording lastBatch;

    Listeners(List<TrainingListener> given) {
        this.given = given;
    }

    /**
     * Until now the list was empty, since DJL's constructor would show it a half-made trainer.
     *
     * @param epochLog null, or what takes each epoch's results, which then have the loss's terms
     */
    void begin(Consumer<Map<String, Float>> epochLog) {
        log = epochLog;
        listening = true;
    }

    boolean updateEvaluators() {
        return firstThatEvaluates() != null;
    }

    void noteBatch(Recording batch) {
        lastBatch = batch;
    }

    @Override
    public TrainingListener get(int index) {
        TrainingListener listener = given.get(index);
        return listener instanceof EvaluatorTrainingListener evaluating
                ? new Recorded(evaluating)
                : listener;
    }

    @Override
    public int size() {
        return listening ? given.size() : 0;
    }

    private TrainingListener firstThatEvaluates() {
        return given.stream()
                .filter(EvaluatorTrainingListener.class::isInstance)
                .findFirst()
                .orElse(null);
    }

    private final class Recorded extends EvaluatorTrainingListener {
        private final EvaluatorTrainingListener listener;

        Recorded(EvaluatorTrainingListener listener) {
            this.listener = listener;
        }

        @Override
        public void onTrainingBatch(Trainer trainer, BatchData batch) {
            measure(lastBatch, () -> listener.onTrainingBatch(trainer, batch));
        }

        @Override
        public void onValidationBatch(Trainer trainer, BatchData batch) {
            measure(null, () -> listener.onValidationBatch(trainer, batch));
        }

        @Override
        public void onEpoch(Trainer trainer) {
            // Here, since DJL's resets the totals, and a later listener may end the fit.
            boolean reports = log != null && listener == firstThatEvaluates();
            if (reports) {
                getLatestEvaluations().putAll(LossTerms.of(trainer));
            }
            listener.onEpoch(trainer);
            if (reports) {
                log.accept(getLatestEvaluations());
            }
        }

        @Override
        public void onTrainingBegin(Trainer trainer) {
            listener.onTrainingBegin(trainer);
        }

        @Override
        public void onTrainingEnd(Trainer trainer) {
            listener.onTrainingEnd(trainer);
        }

        @Override
        public Map<String, Float> getLatestEvaluations() {
            return listener.getLatestEvaluations();
        }

        private void measure(Recording earlier, Runnable evaluators) {
            if (Recording.current() != null) { // A loop by hand may call from its collector.
                evaluators.run();
                return;
            }
            Recording recording = Recording.measuring(earlier);
            try (recording) {
                Faults.run(evaluators);
            }
        }
    }
}
