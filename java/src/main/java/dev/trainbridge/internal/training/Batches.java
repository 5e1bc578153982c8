package dev.trainbridge.internal.training;

import dev.trainbridge.Model;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import java.util.List;
import java.util.function.Supplier;

/** Runs a session's block, loss and evaluators on batches. The caller holds the session's lock. */
final class Batches {
    private final Session session;
    private final Model model;
    private final ParameterStore store;
    private final Scoring scoring;
    private final List<Evaluator> selfKept;
    private final boolean gathers;

    /**
     * Takes the evaluators that the devices compute, with the loss first, and those that have
     * accumulators of their own.
     */
    Batches(Session session, Model model, List<Evaluator> scored, List<Evaluator> selfKept) {
        this.session = session;
        this.model = model;
        this.selfKept = selfKept;
        store = new ParameterStore(model.getNDManager(), false);
        scoring = new Scoring(scored, session.ranks().size() == 1);
        gathers = session.ranks().size() > 1 && !(scoring.isStock() && selfKept.isEmpty());
    }

    /** Runs the block in training mode, within this thread's collector if there is one. */
    NDList forward(NDList data, NDList labels) {
        Supplier<NDList> forward =
                () ->
                        labels == null
                                ? model.getBlock().forward(store, new NDList(data), true)
                                : model.getBlock().forward(store, new NDList(data), labels, null);
        return withinOrAlone(data, forward);
    }

    /** Runs a pass whose outputs are the caller's to keep, as they are. */
    void pass(NDList data, Supplier<NDList> forward) {
        if (Recording.isDifferentiating()) {
            withinOrAlone(data, forward);
        } else {
            computed(data, forward);
        }
    }

    /** Runs the block in inference mode. */
    NDList infer(NDList data) {
        return withinOrAlone(data, () -> model.getBlock().forward(store, new NDList(data), false));
    }

    /** Trains on a batch or validates it, and returns the predictions. */
    NDList score(NDList data, NDList labels, boolean training) {
        long rows = Rows.of(data, labels);
        Scoring.Turn turn = training ? session.beginBatch() : Scoring.Turn.VALIDATION;
        Rows.Whole seen;
        NDList predictions;
        try (Recording recording =
                Recording.open(
                        training ? Recording.Purpose.TRAINING : Recording.Purpose.INFERENCE,
                        session.executor())) {
            try {
                recording.markRows(new NDList(data).addAll(labels));
                predictions =
                        training
                                ? model.getBlock().forward(store, new NDList(data), labels, null)
                                : model.getBlock().forward(store, new NDList(data), false);
                session.followBlock();
                recording.handOut(predictions);
                if (training) {
                    session.notePass(predictions);
                }
                Rows.Whole whole =
                        gathers ? gather(data.getManager(), labels, predictions, rows) : null;
                seen = whole == null ? new Rows.Whole(labels, predictions, rows, true) : whole;
                if (!seen.leads()) {
                    // Every rank runs the loss, but a penalty counts once.
                    recording.stopWeightsLearning();
                }
                Supplier<Goal> goal =
                        () ->
                                scoring.goal(
                                        turn,
                                        seen.labels(),
                                        seen.predictions(),
                                        seen.rows(),
                                        (double) rows / seen.rows());
                recording.pursue(
                        session.joining(scoring.isStock() ? recording.unseen(goal) : goal.get()));
            } catch (RuntimeException | Error e) {
                recording.abandon();
                throw e;
            }
        }
        tellSelfKept(seen, training);
        return new Scored(predictions);
    }

    /** Takes this rank's part in a batch of which it has no rows. */
    void serveOthers(boolean training) {
        if (gathers) {
            try (NDManager scratch = model.getNDManager().newSubManager()) {
                Rows.Whole whole = gather(scratch, new NDList(), new NDList(), 0);
                if (whole != null) {
                    tellSelfKept(whole, training);
                }
            }
        }
    }

    private Rows.Whole gather(NDManager manager, NDList labels, NDList predictions, long rows) {
        Rows.Whole whole =
                Rows.gather(
                        session.remote(),
                        session.ranks().rank(),
                        manager,
                        labels,
                        predictions,
                        rows);
        if (whole == null && rows > 0 && !session.alwaysSplits()) {
            throw new DataException(
                    "The ranks' labels or predictions cannot be joined along their rows, so the"
                        + " loss and the evaluators cannot see them all. Pad every rank's batch to"
                        + " one length, or use optSplit(\"always\") to score each rank by itself.");
        }
        return whole;
    }

    private void tellSelfKept(Rows.Whole batch, boolean training) {
        String[] keys =
                training
                        ? new String[] {
                            EvaluatorTrainingListener.TRAIN_EPOCH,
                            EvaluatorTrainingListener.TRAIN_PROGRESS,
                            EvaluatorTrainingListener.TRAIN_ALL
                        }
                        : new String[] {EvaluatorTrainingListener.VALIDATE_EPOCH};
        for (Evaluator evaluator : selfKept) {
            if (training) {
                evaluator.resetAccumulator(EvaluatorTrainingListener.TRAIN_ALL);
            }
            evaluator.updateAccumulators(
                    keys, new NDList(batch.labels()), new NDList(batch.predictions()));
        }
    }

    private NDList withinOrAlone(NDList data, Supplier<NDList> forward) {
        if (!Recording.isDifferentiating()) {
            return alone(data, forward);
        }
        Recording.current().markRows(data);
        NDList outputs = forward.get();
        session.followBlock();
        return outputs;
    }

    private NDList alone(NDList data, Supplier<NDList> forward) {
        // Copies, since a block may return its input or a weight.
        return computed(
                data, () -> new NDList(forward.get().stream().map(NDArray::duplicate).toList()));
    }

    private NDList computed(NDList data, Supplier<NDList> forward) {
        try (Recording recording =
                Recording.open(Recording.Purpose.INFERENCE, session.executor())) {
            try {
                recording.markRows(data);
                NDList outputs = forward.get();
                session.followBlock();
                recording.finish(outputs);
                return outputs;
            } catch (RuntimeException | Error e) {
                recording.abandon();
                throw e;
            }
        }
    }
}
