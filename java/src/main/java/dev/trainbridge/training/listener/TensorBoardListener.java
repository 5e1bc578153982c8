package dev.trainbridge.training.listener;

import dev.trainbridge.internal.files.Home;
import dev.trainbridge.internal.remote.RemoteEvents;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.internal.training.RunLog;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.evaluator.Evaluator;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;

/**
 * Writes TensorBoard events: {@code batch/loss} and the like every tenth step, and {@code
 * epoch/train_loss} and the like. Each run has a subfolder, and a resumed run goes on in its own.
 * Add it after {@link TrainingListener.Defaults}.
 */
public final class TensorBoardListener extends TrainingListenerAdapter {
    private static final int EVERY = 10;
    private static final Set<String> OUR_TAGS = Set.of("loss", "rate", "gradient_norm");

    private final String folder;
    private RemoteEvents events;

    public TensorBoardListener(Path folder) {
        this.folder = Home.absolute(folder);
    }

    @Override
    public void onTrainingBatch(Trainer trainer, BatchData batchData) {
        open(trainer);
        int step = Access.LOG.of(trainer).session().steps() + 1;
        if (step % EVERY == 0) {
            Map<String, Float> scalars = new HashMap<>();
            for (Evaluator evaluator : trainer.getEvaluators()) {
                scalars.put(
                        tagOf(evaluator, trainer),
                        evaluator.getAccumulator(EvaluatorTrainingListener.TRAIN_ALL));
            }
            add(step, scalars);
        } else if (step % EVERY == 1 && !Float.isNaN(trainer.getLearningRate())) {
            // A batch is heard of before its step, so these come a batch late.
            add(
                    step - 1,
                    Map.of(
                            "batch/rate",
                            trainer.getLearningRate(),
                            "batch/gradient_norm",
                            trainer.getGradientNorm()));
        }
    }

    @Override
    public void onEpoch(Trainer trainer) {
        open(trainer);
        Map<String, Float> scalars = new HashMap<>();
        trainer.getTrainingResult()
                .getEvaluations()
                .forEach((name, value) -> scalars.put("epoch/" + name, value));
        scalars.values().removeIf(value -> value.isNaN()); // There was no validation.
        add(Access.LOG.of(trainer).session().steps(), scalars);
    }

    @Override
    public void onTrainingEnd(Trainer trainer) {
        if (events != null) {
            events.close();
            events = null;
        }
    }

    private static String tagOf(Evaluator evaluator, Trainer trainer) {
        if (evaluator == trainer.getLoss()) {
            return "batch/loss";
        }
        String name = evaluator.getName();
        return (OUR_TAGS.contains(name) ? "batch_metrics/" : "batch/") + name;
    }

    /** Not when training begins, since a run that is resumed learns its step only later. */
    private void open(Trainer trainer) {
        RunLog log = Access.LOG.of(trainer);
        if (trainer.getRank() == 0 && (events == null || !events.run().equals(log.loggedAs()))) {
            onTrainingEnd(trainer);
            events = RemoteEvents.open(folder, log.loggedAs(), log.session().steps());
            log.logAs(events.run());
        }
    }

    private void add(int step, Map<String, Float> scalars) {
        if (events != null) {
            events.add(step, scalars);
        }
    }
}
