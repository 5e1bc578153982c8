package dev.trainbridge.djl;

import ai.djl.engine.EngineException;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.remote.RemoteWorld;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;

/** A trainer's checkpoints: ours, with the count of updates that DJL's optimizer keeps. */
final class Checkpoints {
    private Checkpoints() {}

    static void save(DjlTrainer trainer, RemoteTrainer.Destination place, Map<String, ?> position) {
        Training training = ready(trainer);
        trainer.extras.follow();
        training.run(
                () -> {
                    Map<String, Object> noted = new HashMap<>(position);
                    noted.put("updates", training.requireSchedule().updates());
                    noted.put("frozen", frozenMark(trainer));
                    training.session.storage().save(place, noted);
                });
    }

    /** Returns the position that was saved. A block without weights takes the saved shapes. */
    static Map<?, ?> load(DjlTrainer trainer, Path file) {
        if (!trainer.getModel().getBlock().isInitialized()) {
            var inputs =
                    Faults.asDjls(() -> trainer.training().session.storage().savedInputs(file));
            if (inputs.length > 0) {
                trainer.initialize(Across.djls(inputs));
            }
        }
        Training training = ready(trainer);
        long mark = frozenMark(trainer);
        RemoteWorld world = training.session.ranks().world();
        if (mark != 0
                && Faults.asDjls(() -> world.savedPosition(file)).get("frozen") instanceof Long then
                && then != mark) {
            throw new EngineException(file + PretrainedModel.OTHER_BASE);
        }
        AtomicReference<Map<?, ?>> position = new AtomicReference<>();
        training.run(
                () -> {
                    position.set(training.session.storage().load(file, false));
                    training.restored(
                            position.get().get("updates") instanceof Number updates
                                    ? updates.intValue()
                                    : training.session.steps());
                });
        return position.get();
    }

    private static long frozenMark(DjlTrainer trainer) {
        return PretrainedModel.frozenMark(trainer.getModel().getBlock());
    }

    private static Training ready(DjlTrainer trainer) {
        if (!trainer.getModel().getBlock().isInitialized()) {
            throw new IllegalStateException(
                    "The block has no weights for a checkpoint. Call Trainer.initialize first.");
        }
        Training training = trainer.training();
        training.requireSchedule();
        training.run(training::fetchMoments);
        return training;
    }
}
