package dev.trainbridge.internal.training;

import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.DeviceException;
import dev.trainbridge.engine.GradientException;
import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.internal.Structure;
import dev.trainbridge.internal.array.Executor;
import dev.trainbridge.internal.array.Fingerprint;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.data.Shareable;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.remote.RemoteEngine;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.remote.RemoteWorld;
import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.internal.resume.LastFit;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.tracker.ParameterTracker;
import dev.trainbridge.training.tracker.Tracker;
import java.lang.ref.Cleaner;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/** One Python trainer, driven from Java. Calls from several threads take turns. */
public final class Session implements HostArray.Keeper, Manager.Resource {
    private static final double DEFAULT_RANK_SECONDS = 600;
    private static final Cleaner CLEANER = Cleaner.create();

    private final Model model;
    private final Map<String, Object> settings;
    private final boolean trains;
    private final boolean captures;
    private final boolean synchronises;
    private final boolean alwaysSplits;
    private final Batches batches;
    private final PendingGradients gradients = new PendingGradients(this);
    private final Scoreboard scoreboard;
    private final ParameterTracker rate;
    private final boolean differsByParameter;
    private final Ranks ranks;
    private final Place place;
    private RuntimeException announced;
    private Weights weights;
    private Devices executor;
    private long followed;

    private volatile RemoteTrainer remote;
    private volatile int steps;
    private volatile float lastRate = Float.NaN;
    private volatile float lastNorm = Float.NaN;
    private int skippedSteps;
    private int epochs;
    private volatile String loggedAs;
    private volatile LastFit lastFit;
    private boolean hostIsStale;
    private volatile String endedBecause;
    private boolean hasEnded;
    private Cleaner.Cleanable leftBehind;
    private volatile Consumer<Fingerprint> passWatcher;
    private volatile long revision;
    private volatile Runnable beforeHandOver = () -> {};

    /**
     * Checks the devices. The Python trainer is made once the weights have shapes.
     *
     * @param evaluators the loss, then whatever else is to be measured
     * @param selfKept the evaluators that have accumulators of their own
     * @param options keyword arguments of the Python trainer
     */
    public Session(
            Model model,
            Device[] devices,
            UpdateRule rule,
            List<Evaluator> evaluators,
            List<Evaluator> selfKept,
            Map<String, ?> options) {
        this(model, devices, rule, evaluators, selfKept, options, false);
    }

    private Session(
            Model model,
            Device[] devices,
            UpdateRule rule,
            List<Evaluator> evaluators,
            List<Evaluator> selfKept,
            Map<String, ?> options,
            boolean forLoops) {
        this.model = model;
        trains = forLoops || !evaluators.isEmpty();
        captures = Boolean.TRUE.equals(options.get("graphs"));
        synchronises = !Boolean.FALSE.equals(options.get("sync_batch_norm"));
        alwaysSplits = "always".equals(options.get("split"));
        rate = rule.rate();
        differsByParameter =
                Stream.of(rate.getClass().getMethods())
                        .anyMatch(
                                method ->
                                        method.getName().equals("getNewValue")
                                                && method.getParameterCount() == 2
                                                && method.getDeclaringClass() != Tracker.class);
        settings = new HashMap<>();
        String engine = model.getNDManager().getEngine().getEngineName();
        List<String> names = Stream.of(devices).map(Device::toString).toList();
        new RemoteEngine(engine).checkDevices(names);
        place = new Place(engine, devices[0].isGpu() ? devices[0].getDeviceId() : -1);
        settings.putAll(Map.of("engine", engine, "devices", names, "twins", forLoops));
        Double timeout =
                options.get("rank_timeout") instanceof Double given ? given : DEFAULT_RANK_SECONDS;
        ranks = new Ranks(RemoteWorld.join(trains ? timeout : null));
        settings.putAll(
                Map.of(
                        "optimizer",
                        rule.name(),
                        "settings",
                        rule.settings(),
                        "scores",
                        evaluators.size(),
                        "options",
                        options));
        scoreboard = new Scoreboard(evaluators, this::catchUp);
        batches = new Batches(this, model, evaluators, selfKept);
    }

    /**
     * Makes a session for a caller that has its own loss, evaluators and schedule. In a job, every
     * rank records the whole of each batch, and Python shares out the rows.
     */
    public static Session forLoops(
            Model model, Device[] devices, UpdateRule rule, Map<String, ?> options) {
        return new Session(model, devices, rule, List.of(), List.of(), options, true);
    }

    /** Draws the weights that the block lacks, and puts them all on the devices. */
    public synchronized void initialize(Shape... shapes) {
        requireOpen();
        if (weights == null
                || followed != Structure.version() && !model.getBlock().isInitialized()) {
            model.getBlock().initialize(model.getNDManager(), model.getDataType(), shapes);
        }
        if (weights == null) {
            start();
        }
    }

    /**
     * Runs forward and backward on every device, and returns the predictions when all have ended.
     */
    public synchronized NDList train(Batch batch) {
        Collector.requireNone("A training batch");
        try {
            if (batch instanceof Shareable.Spare) {
                initialize(batch.getData().getShapes());
                batches.serveOthers(true);
                return new NDList();
            }
            Rows.of(batch.getData(), batch.getLabels());
            ready(batch.getData());
            return batches.score(batch.getData(), batch.getLabels(), true);
        } catch (RuntimeException e) {
            announce(e);
            throw e;
        }
    }

    /** Runs the block in training mode. The labels may be null. */
    public synchronized NDList forward(NDList data, NDList labels) {
        ready(data);
        return batches.forward(data, labels);
    }

    /** Records the caller's own pass over the block. Outside a collector it also runs it. */
    public synchronized void pass(NDList data, Supplier<NDList> forward) {
        ready(data);
        batches.pass(data, forward);
    }

    /** Has a failure on this rank thrown on the others too. */
    public synchronized void announce(RuntimeException failure) {
        if (ranks.size() > 1
                && weights != null
                && endedBecause == null
                && failure != announced
                && !Bridge.isKnownToAll(failure)) {
            announced = failure;
            remote.announce(failure.toString());
        }
    }

    /** Takes this rank's part in so many training batches that only others have. */
    public synchronized void sitOut(int count) {
        for (int i = 0; i < count && weights != null; i++) {
            batches.serveOthers(true);
        }
    }

    /** Takes a step with no rows of this rank's. Returns false once no rank has any. */
    public synchronized boolean stepForOtherRanks() {
        if (ranks.size() == 1 || weights == null) {
            return false;
        }
        batches.serveOthers(true);
        return step(this::scheduled, false, true, true).rows() > 0;
    }

    /** Validates no rows of this rank's. Returns false once no rank has any. */
    public synchronized boolean validateForOtherRanks() {
        if (ranks.size() == 1 || weights == null) {
            return false;
        }
        batches.serveOthers(false);
        return credit(remote.validateNothing());
    }

    public Ranks ranks() {
        return ranks;
    }

    /**
     * Checks the gradients, and updates the weights. If timed, returns the seconds of the
     * reduction, of the update and of each device's computing.
     */
    public synchronized List<Double> step(boolean timed, boolean patient) {
        return step(this::scheduled, timed, false, patient).seconds();
    }

    /** Throws if the patient steps so far have had a loss to lower, and never a gradient. */
    public synchronized void requireLearning() {
        if (weights != null) {
            remote.requireLearning();
        }
    }

    /** Steps by the caller's own schedule, which is given the weights in the order of its rates. */
    public synchronized void step(Function<List<HostArray>, RemoteTrainer.Terms> schedule) {
        step(() -> schedule.apply(weights.arrays()), false, false, false);
    }

    /** Tells whether a backward pass, or an edit of a gradient, awaits its step. */
    public synchronized boolean hasGradients() {
        requireBackward();
        followBlock();
        return gradients.areOnDevices() || !weights.withGradientsOnHost().isEmpty();
    }

    /** Sets what is done before another trainer takes the weights over. */
    public void beforeHandOver(Runnable action) {
        beforeHandOver = action;
    }

    /** Copies the optimizer's state to the host, for each weight that has any. */
    public synchronized Map<HostArray, RemoteTrainer.Moments> moments() {
        Map<HostArray, RemoteTrainer.Moments> found = new IdentityHashMap<>();
        if (weights != null && isOpen()) {
            remote.moments().forEach((index, each) -> found.put(weights.arrays().get(index), each));
        }
        return found;
    }

    /** Gives the optimizer this state for these weights. */
    public synchronized void addMoments(Map<HostArray, RemoteTrainer.Moments> more) {
        requireWeights("give moments to");
        Map<Integer, RemoteTrainer.Moments> byIndex = new HashMap<>();
        more.forEach((array, each) -> byIndex.put(weights.indexOf(array), each));
        remote.addMoments(byIndex);
    }

    /** Tells whether it can still be used. */
    public boolean isOpen() {
        return endedBecause == null;
    }

    private void requireBackward() {
        requireOpen();
        if (weights == null && model.getBlock().isInitialized()) {
            start(true); // The loop has called the block itself, and never the trainer.
        }
        if (weights == null) {
            throw new GradientException(
                    "step() found no finished backward pass. Train on a batch first.", null);
        }
    }

    private RemoteTrainer.Terms scheduled() {
        List<Float> rates =
                rate instanceof Tracker all && !differsByParameter
                        ? List.of(all.getNewValue(steps + 1))
                        : weights.ids().stream()
                                .map(id -> rate.getNewValue(id, steps + 1))
                                .toList();
        return new RemoteTrainer.Terms(rates, null, 1);
    }

    private RemoteTrainer.Stepped step(
            Supplier<RemoteTrainer.Terms> schedule, boolean timed, boolean ifAny, boolean patient) {
        requireBackward();
        Recording.beforeChanging(variable -> variable.keeper() == this);
        sendChangedWeights();
        RemoteTrainer.Terms terms = schedule.get();
        try {
            if (executor.trainableHasChanged()) {
                bringGradients();
            }
            gradients.sendBack(weights);
            revision++;
            hostIsStale = true;
            RemoteTrainer.Stepped reply = remote.step(terms, timed, ifAny, patient);
            if (reply.counts().skipped() == skippedSteps && !reply.totals().isEmpty()) {
                if (ranks.size() > 1) {
                    scoreboard.batchTrained(); // Another rank's, at least.
                }
                scoreboard.creditTraining(reply.totals());
            }
            countSteps(reply.counts());
            if (reply.rows() > 0) {
                lastRate = terms.rates().isEmpty() ? Float.NaN : terms.rates().get(0);
                lastNorm = (float) reply.gradientNorm();
            }
            return reply;
        } finally {
            endStep();
        }
    }

    /** Credits the evaluators with a batch, trains nothing, and returns the predictions. */
    public synchronized NDList validate(Batch batch) {
        if (batch instanceof Shareable.Spare) {
            initialize(batch.getData().getShapes());
            validateForOtherRanks();
            return new NDList();
        }
        Rows.of(batch.getData(), batch.getLabels());
        ready(batch.getData());
        return batches.score(batch.getData(), batch.getLabels(), false);
    }

    private boolean credit(List<Total> totals) {
        if (!totals.isEmpty()) {
            scoreboard.creditValidation(totals);
        }
        return !totals.isEmpty();
    }

    /** Returns the block's outputs in inference mode, which will belong to this manager. */
    public synchronized NDList predict(NDList data, NDManager manager) {
        ready(data);
        NDList outputs = batches.infer(data);
        if (!trains || !Recording.isDifferentiating()) {
            outputs.forEach(output -> HostArray.of(output).moveTo(manager));
        }
        return outputs;
    }

    /** Writes a checkpoint, with a loop's position in it, to a file or to a run's folder. */
    public synchronized void save(RemoteTrainer.Destination place, Map<String, ?> position) {
        requireWeights("save");
        sendChangedWeights();
        Map<String, Object> noted = new HashMap<>(position);
        noted.put(
                "inputs",
                Stream.of(model.getBlock().getInputShapes()).map(Shape::getShape).toList());
        if (loggedAs != null) {
            noted.put("logged_as", loggedAs);
        }
        remote.save(place, noted);
    }

    /**
     * Reads a checkpoint, and returns its position. A block without shapes takes the saved ones.
     */
    public synchronized Map<?, ?> load(Path file, boolean weightsOnly, boolean resuming) {
        requireOpen();

        if (weights == null && !model.getBlock().isInitialized()) {
            Shape[] inputs = ranks.world().savedInputs(file);
            if (inputs.length > 0) {
                initialize(inputs);
            }
        }
        requireWeights("load into");
        Recording.beforeChanging(variable -> variable.keeper() == this);
        sendChangedWeights();
        catchUp();
        RemoteTrainer.Restored reply = remote.restore(file, weightsOnly);
        revision++;
        hostIsStale = true;
        endStep();
        if (resuming) {
            loggedAs = (String) reply.position().get("logged_as");
        } else if (reply.counts().steps() < steps) {
            loggedAs = null; // The steps that it would log again would hide those that it has.
        }
        countSteps(reply.counts());
        return reply.position();
    }

    /** Throws if loading a run's checkpoint would undo training that it does not hold. */
    public synchronized void requireNoRollback(Path file) {
        if (steps > 0) {
            requireWeights("compare");
            sendChangedWeights();
            remote.requireNoRollback(file);
        }
    }

    /** Returns null before the first. */
    public LastFit lastFit() {
        return lastFit;
    }

    public void setLastFit(LastFit fit) {
        lastFit = fit;
    }

    /** Sets who is shown each training pass, or null for nobody. */
    public void watchPasses(Consumer<Fingerprint> watcher) {
        passWatcher = watcher;
    }

    /** Takes the outputs of a training pass that this thread is recording. */
    public void notePass(NDList predictions) {
        Consumer<Fingerprint> watcher = passWatcher;
        if (watcher != null) {
            watcher.accept(Fingerprint.of(predictions));
        }
    }

    @Override
    public long revision() {
        return revision;
    }

    @Override
    public List<HostArray> arrays() {
        return weights.arrays();
    }

    /** Returns where its inputs may stay between calls, or null if they are always sent. */
    Place place() {
        return ranks.size() == 1 && place.engine().equals("PyTorch") ? place : null;
    }

    /** Writes the block as ONNX. */
    public synchronized void export(Path file, NDList example) {
        requireWeights("export");
        sendChangedWeights();
        new Export(model, executor, remote, example).write(file);
    }

    @Override
    public boolean synchronises() {
        return synchronises;
    }

    boolean alwaysSplits() {
        return alwaysSplits;
    }

    @Override
    public int steps() {
        return steps;
    }

    public float lastRate() {
        return lastRate;
    }

    public float lastNorm() {
        return lastNorm;
    }

    /** Returns how many epochs a fit has ended, in this process or in the run that it resumed. */
    public synchronized int epochs() {
        return epochs;
    }

    /** Returns the run in TensorBoard that further steps belong to, or null for a new one. */
    public String loggedAs() {
        return loggedAs;
    }

    public void logAs(String run) {
        loggedAs = run;
    }

    public synchronized void noteEpoch() {
        epochs++;
    }

    public synchronized int skippedSteps() {
        return skippedSteps;
    }

    @Override
    public synchronized void refresh() {
        if (hostIsStale) {
            weights.receive(remote.weights());
            hostIsStale = false;
            if (leftBehind != null) {
                weights.setKeeper(null);
                leftBehind.clean();
            }
        }
    }

    @Override
    public Executor executor() {
        return executor;
    }

    @Override
    public synchronized void bringGradients() {
        if (gradients.areOnDevices() && endedBecause == null) {
            catchUp();
            gradients.take(remote, weights);
            scoreboard.endStep();
        }
    }

    @Override
    public synchronized void expectGradients(Set<HostArray.Keeper> reached) {
        gradients.expect(reached, weights);
    }

    /** Returns how many graphs Python has been sent. */
    public synchronized long graphsSent() {
        return executor.graphsSent();
    }

    @Override
    public void handOver() {
        beforeHandOver.run();
        end("Its block has been cleared, or taken over by a newer trainer. Use the newer one.");
    }

    @Override
    public void close() {
        end("It is closed, or its model is. Make a new trainer; an open model keeps its weights.");
    }

    /** Makes calls even on an interrupted thread. Returns false if Python is dead or stuck. */
    public boolean finish(Runnable calls) {
        return Bridge.finish(handle(), calls);
    }

    private long handle() {
        return remote == null ? ranks.world().handle() : remote.handle();
    }

    private void end(String reason) {
        if (endedBecause != null) {
            return;
        }
        // Asked without the monitor, which a thread in a stuck call holds.
        boolean answers = finish(() -> {});
        if (!answers) {
            endedBecause = reason;
            Bridge.cutOff(handle());
        }
        end(reason, answers);
    }

    private synchronized void end(String reason, boolean answers) {
        if (hasEnded) {
            return;
        }
        hasEnded = true;
        boolean closed = false;
        try {
            closed = answers && (weights == null || finish(this::bringHome));
        } finally {
            endedBecause = reason;
            if (weights != null) {
                // If Python took newer weights with it, reading the old ones must go on failing.
                if (trains && !hostIsStale) {
                    weights.setKeeper(null);
                }
                endStep();
            }
            if (closed) {
                ranks.world().close();
            } else if (Bridge.isAlive(handle())) {
                leaveBehind();
            }
        }
    }

    /** Python is stuck, or only slow. It keeps newer weights for as long as they can be read. */
    private void leaveBehind() {
        long[] handles = LongStream.of(handle(), ranks.world().handle()).distinct().toArray();
        leftBehind = CLEANER.register(this, () -> LongStream.of(handles).forEach(Bridge::abandon));
        if (trains
                && hostIsStale
                && model.getNDManager() instanceof Manager owner
                && owner.isOpen()) {
            owner.own(leftBehind::clean);
        } else {
            leftBehind.clean();
        }
    }

    private void bringHome() {
        Recording.beforeChanging(variable -> variable.keeper() == this);
        Recording.retireAll(executor.parked());
        catchUp();
        if (hostIsStale && !remote.hasPending()) {
            refresh(); // Apart from the close, whose reply an interrupt would lose for good.
        }
        List<Payload> last = remote.close(hostIsStale);
        if (hostIsStale) {
            weights.receive(last);
            hostIsStale = false;
        }
    }

    RemoteTrainer remote() {
        return remote;
    }

    Scoring.Turn beginBatch() {
        gradients.dropStrays(weights);
        return gradients.haveBegun() ? Scoring.Turn.LATER_IN_STEP : Scoring.Turn.FIRST_OF_STEP;
    }

    /** Counts the steps and the edits of weights by hand. */
    long updates() {
        return steps + weights.changes();
    }

    Goal joining(Goal goal) {
        return gradients.joining(goal);
    }

    void beforeRun() {
        requireOpen();
        sendChangedWeights();
    }

    void afterRun(Goal goal, List<Total> totals) {
        if (goal != null && goal.target() == null) {
            credit(totals);
        } else if (goal != null) {
            gradients.noteBackward(goal.kind());
            if (!goal.scores().isEmpty()) {
                scoreboard.batchTrained();
            }
            revision++;
            hostIsStale = true; // Batch statistics move before any step.
        }
    }

    /** A failure on a device drops the pending step. One that was found beforehand leaves it. */
    void afterFailure(Goal goal, RuntimeException failure) {
        boolean fromPython =
                failure instanceof WorkerException
                        || failure instanceof DeviceException
                        || failure instanceof DataException;
        if (goal != null && fromPython && gradients.areOnDevices() && !remote.hasPending()) {
            endStep();
        }
    }

    /** Takes on the layers that the block has gained, and lets go of those that it has lost. */
    void followBlock() {
        long version = Structure.version();
        if (version == followed || !model.getBlock().isInitialized()) {
            return;
        }
        Weights newer = new Weights(model.getBlock(), trains);
        if (!newer.arrays().equals(weights.arrays())) {
            refresh();
            bringGradients();
            Recording.retireAll(executor.parked());
            List<Integer> earlier = newer.arrays().stream().map(weights::indexOf).toList();
            if (trains) {
                newer.takeOverFor(this);
            }
            newer.send(arrays -> remote.reopen(settingsFor(newer), earlier, arrays));
            if (trains) {
                weights.setKeeper(null);
            }
            adopt(newer);
            executor.startOver(newer);
        }
        followed = version;
    }

    private void start() {
        start(false);
    }

    private void start(boolean withGradients) {
        Weights taken = new Weights(model.getBlock(), trains);
        if (trains) {
            taken.takeOverFor(this);
        }
        if (trains && !withGradients) {
            gradients.end(taken); // Left from when it was part of another model's loss.
        }
        taken.send(
                arrays -> remote = RemoteTrainer.open(ranks.world(), settingsFor(taken), arrays));
        executor = new Devices(this, remote, taken, captures);
        adopt(taken);
    }

    private void adopt(Weights taken) {
        weights = taken;
        hostIsStale = ranks.size() > 1; // They now have rank 0's.
        if (trains) {
            weights.setKeeper(this);
        }
    }

    private Map<String, ?> settingsFor(Weights taken) {
        Map<String, Object> request = new HashMap<>(settings);
        request.putAll(
                Map.of(
                        "statistics",
                        taken.statistics(),
                        "names",
                        taken.names(),
                        "seed",
                        Randomness.stream().nextInt(Integer.MAX_VALUE)));
        return request;
    }

    private void ready(NDList data) {
        requireOpen();
        if (data.isEmpty()) {
            throw new DataException("The block was given no array. Pass at least one.");
        }
        data.forEach(array -> HostArray.of(array).requireOpen());
        if (weights == null && model.getBlock().isInitialized()) {
            start();
        }
        if (weights == null && !trains) {
            throw new IllegalStateException(
                    "The model has no weights to predict with. Train it, or initialize its block.");
        }
        initialize(data.getShapes());
        followBlock();
    }

    private void endStep() {
        scoreboard.endStep();
        if (trains) {
            gradients.end(weights);
        }
    }

    private void sendChangedWeights() {
        if (weights.changedOnHost()) {
            weights.send(remote::assign);
        }
    }

    private void countSteps(RemoteTrainer.Counts counts) {
        steps = counts.steps();
        skippedSteps = counts.skipped();
    }

    private synchronized void catchUp() {
        // Other ranks' totals come only with the step.
        if (scoreboard.hasUnread() && ranks.size() == 1) {
            scoreboard.creditTraining(remote.pending());
        }
    }

    private void requireOpen() {
        if (endedBecause != null) {
            throw new IllegalStateException("This trainer cannot be used. " + endedBecause);
        }
    }

    private void requireWeights(String purpose) {
        requireOpen();
        if (weights == null && !model.getBlock().isInitialized()) {
            throw new IllegalStateException(
                    "The block has no weights to " + purpose + ". Call Trainer.initialize first.");
        }
        if (weights == null) {
            start();
        }
        followBlock();
    }
}
