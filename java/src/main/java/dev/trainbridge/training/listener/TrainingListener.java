package dev.trainbridge.training.listener;

import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.Batch;

/** Hears how training goes, on the thread that drives it. */
public interface TrainingListener {
    void onTrainingBegin(Trainer trainer);

    /** Called after a batch's backward pass, before the step. */
    void onTrainingBatch(Trainer trainer, BatchData batchData);

    void onValidationBatch(Trainer trainer, BatchData batchData);

    void onEpoch(Trainer trainer);

    void onTrainingEnd(Trainer trainer);

    /** The usual sets of listeners. None checks for divergence, since every step does. */
    interface Defaults {
        /** Returns the listeners that fill {@link Trainer#getTrainingResult}. */
        static TrainingListener[] basic() {
            return new TrainingListener[] {
                new EpochTrainingListener(), new EvaluatorTrainingListener()
            };
        }

        /** Returns the basic listeners and a progress bar. */
        static TrainingListener[] logging() {
            return logging(1);
        }

        /** Returns the basic listeners, and a progress bar for one epoch in so many. */
        static TrainingListener[] logging(int frequency) {
            return new TrainingListener[] {
                new EpochTrainingListener(),
                new EvaluatorTrainingListener(),
                new LoggingTrainingListener(frequency)
            };
        }
    }

    /** What a listener is told of a batch. Predictions stay on the devices. */
    final class BatchData {
        private final Batch batch;

        public BatchData(Batch batch) {
            this.batch = batch;
        }

        public Batch getBatch() {
            return batch;
        }
    }
}
