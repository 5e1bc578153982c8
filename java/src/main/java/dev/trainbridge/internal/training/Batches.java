package dev.trainbridge.internal.training;

import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.SavedState;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.data.Shareable;
import dev.trainbridge.internal.session.BatchRows;
import dev.trainbridge.internal.session.Collector;
import dev.trainbridge.internal.session.LossKind.Turn;
import dev.trainbridge.internal.session.RankCheck;
import dev.trainbridge.internal.session.Scores;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.internal.session.TrainerSettings;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import java.util.stream.Stream;

/** Runs a model's block, loss and evaluators on batches, in a session. Thread-safe. */
public final class Batches {
    private final Session session;
    private final Model model;
    private final ParameterStore store;
    private final Scoring scoring;
    private final Rates rates;
    private final List<Evaluator> selfKept;
    private final boolean gathers;

    /**
     * Opens the session.
     *
     * @param scored the evaluators that the devices compute, with the loss first
     * @param selfKept those that have accumulators of their own
     * @param options keyword arguments of the Python trainer
     */
    public Batches(
            Model model,
            List<Device> devices,
            UpdateRule rule,
            List<Evaluator> scored,
            List<Evaluator> selfKept,
            Map<String, ?> options) {
        this.model = model;
        this.selfKept = selfKept;
        Manager manager = (Manager) model.getNDManager();
        String engine = manager.getEngine().getEngineName();
        List<Ledger> ledgers = scored.stream().map(Access.LEDGER::of).toList();
        session =
                new Session(
                        new BlockNetwork(model),
                        new TrainerSettings(
                                engine, devices, rule.name(), rule.settings(), options, false),
                        new Scores(ledgers.size(), new Scoreboard(ledgers)),
                        manager);
        ledgers.forEach(ledger -> ledger.setCatchUp(session::catchUp));
        store = new ParameterStore(manager, false);
        scoring = new Scoring(scored, session.ranks().size() == 1);
        rates = new Rates(rule.rate(), session, model);
        gathers = session.ranks().size() > 1 && !(scoring.isStock() && selfKept.isEmpty());
    }

    public Session session() {
        return session;
    }

    /** Draws the weights that the block lacks, and puts them all on the devices. */
    public void initialize(Shape... shapes) {
        synchronized (session) {
            session.requireOpen();
            if (!session.hasStarted()
                    || !session.isUpToDate() && !model.getBlock().isInitialized()) {
                model.getBlock().initialize(model.getNDManager(), model.getDataType(), shapes);
            }
            session.requireWeights("train");
        }
    }

    /** Runs forward and backward on every device, and returns the predictions at their end. */
    public NDList train(Batch batch) {
        Collector.requireNone("A training batch");
        synchronized (session) {
            try {
                if (batch instanceof Shareable.Spare) {
                    followBlock(batch, true);
                    serveOthers(true);
                    return new NDList();
                }
                BatchRows.of(batch.getData(), batch.getLabels());
                prepareFor(batch.getData());
                return score(batch.getData(), batch.getLabels(), true);
            } catch (RuntimeException e) {
                session.announce(e);
                throw e;
            }
        }
    }

    /** Credits the evaluators with a batch, trains nothing, and returns the predictions. */
    public NDList validate(Batch batch) {
        synchronized (session) {
            if (batch instanceof Shareable.Spare) {
                followBlock(batch, false);
                validateForOtherRanks();
                return new NDList();
            }
            BatchRows.of(batch.getData(), batch.getLabels());
            prepareFor(batch.getData());
            return score(batch.getData(), batch.getLabels(), false);
        }
    }

    /** Runs the block, within this thread's collector if there is one. The labels may be null. */
    public NDList forward(NDList data, NDList labels, boolean training) {
        // Copies, since a block may return its input or a weight.
        Supplier<NDList> copied =
                () -> {
                    NDList outputs = predict(data, labels, training);
                    return new NDList(outputs.stream().map(NDArray::duplicate).toList());
                };
        synchronized (session) {
            prepareFor(data);
            if (!Recording.isDifferentiating()) {
                return session.pass(data, copied);
            }
            NDList outputs = session.pass(data, () -> predict(data, labels, training));
            session.tryInLoop(callOf(data, labels, outputs, training));
            return outputs;
        }
    }

    /** Returns the seconds of the reduction, of the update and of each device's pass, if timed. */
    public List<Double> step(boolean timed, boolean patient) {
        return session.step(rates, timed, false, patient).seconds();
    }

    /** Takes this rank's part in so many training batches that only others have. */
    public void sitOut(int count) {
        synchronized (session) {
            for (int i = 0; i < count && session.hasStarted(); i++) {
                serveOthers(true);
            }
        }
    }

    /** Takes a step with no rows of this rank's. Returns false once no rank has any. */
    public boolean stepForOtherRanks() {
        synchronized (session) {
            if (session.ranks().size() == 1 || !session.hasStarted()) {
                return false;
            }
            serveOthers(true);
            return session.step(rates, false, true, true).rows() > 0;
        }
    }

    /** Validates no rows of this rank's. Returns false once no rank has any. */
    public boolean validateForOtherRanks() {
        synchronized (session) {
            if (session.ranks().size() == 1 || !session.hasStarted()) {
                return false;
            }
            serveOthers(false);
            return session.validateNothing();
        }
    }

    /** Writes the block as ONNX. */
    public void export(Path file, NDList example) {
        session.storage()
                .export(file, example, inputs -> model.getBlock().forward(store, inputs, false));
    }

    private void prepareFor(NDList data) {
        session.requireOpen();
        Session.requireData(data);
        if (!session.isUpToDate() && !model.getBlock().isInitialized()) {
            initialize(data.getShapes());
        }
        session.requireWeights("run");
    }

    /** Ranks must settle a loss's kind at once, since they cannot weigh a step's batches anew. */
    private Turn turnOfTraining() {
        if (!session.beginBatch()) {
            return Turn.LATER_IN_STEP;
        }
        return session.ranks().size() > 1 ? Turn.FIRST_OF_SEVERAL : Turn.FIRST_OF_STEP;
    }

    /** Trains on a batch or validates it, and returns the predictions. */
    private NDList score(NDList data, NDList labels, boolean training) {
        long rows = BatchRows.of(data, labels);
        Turn turn = training ? turnOfTraining() : Turn.VALIDATION;
        RankCheck check = session.rankCheck();
        Rows.Whole seen;
        NDList predictions;
        try (Recording recording =
                Recording.open(
                        training ? Recording.Purpose.TRAINING : Recording.Purpose.INFERENCE,
                        session.executor())) {
            try {
                recording.markRows(new NDList(data).addAll(labels));
                predictions = predict(data, labels, training);
                session.followNetwork();
                recording.handOut(predictions);
                if (training) {
                    session.notePass(predictions);
                }
                if (check != null) {
                    check.requireRowsApart(callOf(data, labels, predictions, training));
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
                Goal scored = scoring.isStock() ? recording.unseen(goal) : goal.get();
                if (check != null && seen.rows() > rows) {
                    check.requireOnly(new NDList(seen.labels()).addAll(seen.predictions()), scored);
                }
                recording.pursue(session.joining(scored));
            } catch (RuntimeException | Error e) {
                recording.abandon();
                throw e;
            }
        }
        tellSelfKept(seen, training);
        return new Scored(predictions);
    }

    /** The labels may be null. */
    private NDList predict(NDList data, NDList labels, boolean training) {
        return training && labels != null
                ? model.getBlock().forward(store, new NDList(data), labels, null)
                : model.getBlock().forward(store, new NDList(data), training);
    }

    private RankCheck.Call callOf(NDList data, NDList labels, NDList outputs, boolean training) {
        int inputs = data.size();
        return new RankCheck.Call(
                labels == null ? data : new NDList(data).addAll(labels),
                outputs,
                all -> {
                    NDList others = labels == null ? null : all.subNDList(inputs);
                    return predict(all.subNDList(0, inputs), others, training);
                },
                () -> new SavedState(withChildren(model.getBlock()), Block.class));
    }

    private static Stream<Block> withChildren(Block block) {
        return Stream.concat(
                Stream.of(block),
                block.getChildren().values().stream().flatMap(Batches::withChildren));
    }

    /** Takes this rank's part in a batch of which it has no rows. */
    private void serveOthers(boolean training) {
        if (gathers) {
            try (NDManager scratch = model.getNDManager().newSubManager()) {
                Rows.Whole whole = gather(scratch, new NDList(), new NDList(), 0);
                if (whole != null) {
                    followScoring(whole, training);
                    tellSelfKept(whole, training);
                }
            }
        }
    }

    /** Keeps the block's counters as the other ranks' are. */
    private void followBlock(Batch spare, boolean training) {
        initialize(spare.getData().getShapes());
        if (session.rankCheck() != null && session.rankCheck().blockHasState()) {
            Recording recording = Recording.open(Recording.Purpose.LOOKING, null);
            try (recording) {
                predict(twice(spare.getData()), twice(spare.getLabels()), training);
            }
        }
    }

    /** Batch statistics need two rows. */
    private static NDList twice(NDList arrays) {
        NDList longer = new NDList();
        for (NDArray array : arrays) {
            longer.add(array.concat(array));
            longer.get(longer.size() - 1).setName(array.getName());
        }
        return longer;
    }

    /** Keeps the loss's counters, and what is known of its figure, as the other ranks' are. */
    private void followScoring(Rows.Whole whole, boolean training) {
        if (session.rankCheck() != null) {
            Turn turn = training ? turnOfTraining() : Turn.VALIDATION;
            Recording.sparingly(
                    () -> scoring.goal(turn, whole.labels(), whole.predictions(), whole.rows(), 1));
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
        if (whole == null && rows > 0 && !session.settings().alwaysSplits()) {
            throw new DataException(
                    "The ranks' labels or predictions cannot be joined along their rows, so the"
                            + " loss and the evaluators cannot see them all. Give each an axis of"
                            + " rows, and its other axes one length on every rank, or use"
                            + " optSplit(\"always\") to score each rank by itself.");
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
}
