package dev.trainbridge.training.listener;

import dev.trainbridge.training.Trainer;

/** Counts the epochs, and times them in the metric "epoch". */
public class EpochTrainingListener extends TrainingListenerAdapter {
    private int epochs;
    private long epochBegan;

    public EpochTrainingListener() {}

    @Override
    public void onTrainingBegin(Trainer trainer) {
        epochs = 0;
        epochBegan = System.nanoTime();
    }

    @Override
    public void onEpoch(Trainer trainer) {
        epochs++;
        trainer.addMetric("epoch", epochBegan);
        epochBegan = System.nanoTime();
    }

    public int getNumEpochs() {
        return epochs;
    }
}
