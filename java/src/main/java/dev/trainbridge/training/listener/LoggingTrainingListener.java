package dev.trainbridge.training.listener;

import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.TrainingResult;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.util.ProgressBar;
import java.util.Locale;
import java.util.StringJoiner;

/** Shows a progress bar for each epoch, which ends with the epoch's results. Add it last. */
public class LoggingTrainingListener extends TrainingListenerAdapter {
    private static final long REDRAW_NANOS = 100_000_000;
    private static final int SCALE = 1000;

    private final ProgressBar bar = new ProgressBar();
    private final int frequency;
    private int epoch;
    private long drawn;

    public LoggingTrainingListener() {
        this(1);
    }

    /** Shows one epoch in so many. */
    public LoggingTrainingListener(int frequency) {
        this.frequency = Math.max(frequency, 1);
    }

    @Override
    public void onTrainingBegin(Trainer trainer) {
        epoch = 0;
        drawn = System.nanoTime() - REDRAW_NANOS;
        nextEpoch();
    }

    @Override
    public void onTrainingBatch(Trainer trainer, BatchData batchData) {
        if (epoch % frequency == 0 && System.nanoTime() - drawn >= REDRAW_NANOS) {
            drawn = System.nanoTime();
            Batch batch = batchData.getBatch();
            // Short of the end, which is drawn with the results.
            bar.update(
                    Math.min(
                            SCALE - 1,
                            SCALE * batch.getProgress() / Math.max(batch.getProgressTotal(), 1)));
        }
    }

    @Override
    public void onEpoch(Trainer trainer) {
        if (epoch % frequency == 0) {
            bar.update(SCALE, summary(trainer));
        }
        nextEpoch();
    }

    private void nextEpoch() {
        bar.reset(String.format(Locale.ROOT, "Epoch %2d", ++epoch), SCALE);
    }

    private static String summary(Trainer trainer) {
        TrainingResult result = trainer.getTrainingResult();
        StringJoiner parts = new StringJoiner("  ");
        for (Evaluator evaluator : trainer.getEvaluators()) {
            String name = evaluator == trainer.getLoss() ? "loss" : evaluator.getName();
            Float train = result.getTrainEvaluation(name);
            Float validate = result.getValidateEvaluation(name);
            if (train != null) {
                parts.add(
                        String.format(
                                Locale.ROOT,
                                validate.isNaN() ? "%s %.3f" : "%s %.3f (val %.3f)",
                                name,
                                train,
                                validate));
            }
        }
        return parts.toString();
    }
}
