package dev.trainbridge.training.listener;

import dev.trainbridge.training.Trainer;

/** A listener that does nothing, for overriding only what matters. */
public abstract class TrainingListenerAdapter implements TrainingListener {
    public TrainingListenerAdapter() {}

    @Override
    public void onTrainingBegin(Trainer trainer) {}

    @Override
    public void onTrainingBatch(Trainer trainer, BatchData batchData) {}

    @Override
    public void onValidationBatch(Trainer trainer, BatchData batchData) {}

    @Override
    public void onEpoch(Trainer trainer) {}

    @Override
    public void onTrainingEnd(Trainer trainer) {}
}
