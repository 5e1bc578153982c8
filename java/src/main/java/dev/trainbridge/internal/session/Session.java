package dev.trainbridge.internal.session;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.DeviceException;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.engine.GradientException;
import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.internal.array.Executor;
import dev.trainbridge.internal.array.Fingerprint;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Keeper;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.RowFlow;
import dev.trainbridge.internal.array.SizeReads;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.remote.RemoteEngine;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.remote.RemoteWorld;
import dev.trainbridge.internal.remote.Total;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.List;
import java.util.Set;
import java.util.function.Consumer;
import java.util.function.Supplier;

/**
 * One Python trainer, driven by either face: the passes that are recorded for it, and its step.
 * Calls from several threads take turns, on its lock.
 */
public final class Session implements Keeper, Manager.Resource {
    private final Network network;
    private final TrainerSettings settings;
    private final Scores scores;
    private final Ranks ranks;
    private final Replicas replicas;
    private final Storage storage;
    private final Ending ending;
    private final PendingGradients gradients = new PendingGradients(this);
    private final RankCheck rankCheck = new RankCheck();
    private RuntimeException announced;
    private volatile RemoteTrainer.Counts counts = new RemoteTrainer.Counts(0, 0);
    private volatile float lastRate = Float.NaN;
    private volatile float lastNorm = Float.NaN;
    private volatile Consumer<Fingerprint> passWatcher;
    private volatile Runnable beforeHandOver = () -> {};

    /** Gives the numbers of the next update, for the weights in this order. */
    public interface Schedule {
        RemoteTrainer.Terms next(List<HostArray> weights);
    }

    /**
     * Checks the devices, and joins any other ranks. The Python trainer is made once it is needed.
     *
     * @param owner the manager of the network's model
     */
    public Session(Network network, TrainerSettings settings, Scores scores, Manager owner) {
        this.network = network;
        this.settings = settings;
        this.scores = scores;
        new RemoteEngine(settings.engine()).checkDevices(settings.deviceNames());
        ranks = new Ranks(RemoteWorld.join(settings.rankSeconds()));
        replicas = new Replicas(this, network, weights -> settings.plain(weights, scores.count()));
        storage = new Storage(this, network, replicas);
        ending = new Ending(this, replicas, owner);
        if (rankCheck() != null) {
            SizeReads.watch();
        }
    }

    public TrainerSettings settings() {
        return settings;
    }

    public Ranks ranks() {
        return ranks;
    }

    /** Returns what refuses a pass that a rank cannot make exact, or null if none needs that. */
    public RankCheck rankCheck() {
        boolean isNeeded = ranks.size() > 1 && !settings.ranksShareBatches();
        return isNeeded && !settings.alwaysSplits() ? rankCheck : null;
    }

    public Storage storage() {
        return storage;
    }

    public RemoteTrainer remote() {
        return replicas.remote();
    }

    /** Tells whether it can still be used. */
    public boolean isOpen() {
        return !ending.hasBegun();
    }

    public void requireOpen() {
        ending.requireOpen();
    }

    public synchronized boolean hasStarted() {
        return replicas.haveStarted();
    }

    /** Tells whether the devices are known to have all the network's weights. */
    public synchronized boolean isUpToDate() {
        return replicas.areUpToDate();
    }

    /** Puts the network's present weights on the devices, or throws if it has none. */
    public synchronized void requireWeights(String purpose) {
        requireOpen();
        if (!replicas.haveStarted()) {
            if (!network.isInitialized()) {
                throw new IllegalStateException(
                        "The block has no weights to "
                                + purpose
                                + ". Call Trainer.initialize first.");
            }
            replicas.start(false);
        }
        replicas.follow();
    }

    /** Takes on the layers that a forward pass has added. */
    public synchronized void followNetwork() {
        replicas.follow();
    }

    /** Records a forward pass, whose rows are shared out. Outside a collector it also runs it. */
    public synchronized NDList pass(NDList data, Supplier<NDList> forward) {
        requireData(data);
        requireWeights("run");
        Supplier<NDList> followed =
                () -> {
                    Recording.current().markRows(data);
                    NDList outputs = forward.get();
                    replicas.follow();
                    return outputs;
                };
        if (Recording.isDifferentiating()) {
            return followed.get();
        }
        return Recording.open(Recording.Purpose.INFERENCE, executor()).compute(followed);
    }

    /** Throws unless a block can be given these arrays. */
    public static void requireData(NDList data) {
        if (data.isEmpty()) {
            throw new DataException("The block was given no array. Pass at least one.");
        }
        data.forEach(array -> HostArray.of(array).requireOpen());
    }

    /** Is told that a training batch begins. Returns whether it is the first of its step. */
    public synchronized boolean beginBatch() {
        gradients.dropStrays(replicas.weights());
        return !gradients.haveBegun();
    }

    /** Returns a batch's goal as it can join the pending step. */
    public synchronized Goal joining(Goal goal) {
        return gradients.joining(goal);
    }

    /** Validates no rows of this rank's. Returns false once no rank has any. */
    public synchronized boolean validateNothing() {
        return scores.creditValidation(remote().validateNothing());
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

    /** Has a failure on this rank thrown on the others too. */
    public synchronized void announce(RuntimeException failure) {
        if (ranks.size() > 1
                && replicas.haveStarted()
                && isOpen()
                && failure != announced
                && !Bridge.isKnownToAll(failure)) {
            announced = failure;
            remote().announce(failure.toString());
        }
    }

    /** Throws if the patient steps so far have had a loss to lower, and never a gradient. */
    public synchronized void requireLearning() {
        if (replicas.haveStarted()) {
            remote().requireLearning();
        }
    }

    /** Tells whether a backward pass, or an edit of a gradient, awaits its step. */
    public synchronized boolean hasGradients() {
        requireBackward();
        replicas.follow();
        return gradients.areOnDevices() || !replicas.weights().withGradientsOnHost().isEmpty();
    }

    /**
     * Checks the gradients, and updates the weights.
     *
     * @see RemoteTrainer#step
     */
    public synchronized RemoteTrainer.Stepped step(
            Schedule schedule, boolean timed, boolean ifAny, boolean patient) {
        requireBackward();
        Recording.beforeChanging(variable -> variable.keeper() == this);
        replicas.sendEdits();
        RemoteTrainer.Terms terms = schedule.next(arrays());
        try {
            if (replicas.executor().trainableHasChanged()) {
                bringGradients();
            }
            gradients.sendBack(replicas.weights());
            replicas.noteChange();
            RemoteTrainer.Stepped reply = remote().step(terms, timed, ifAny, patient);
            if (reply.counts().skipped() == skippedSteps() && !reply.totals().isEmpty()) {
                if (ranks.size() > 1) {
                    scores.batchTrained(); // Another rank's, at least.
                }
                scores.creditTraining(reply.totals());
            }
            count(reply.counts());
            if (reply.rows() > 0) {
                lastRate = terms.rates().isEmpty() ? Float.NaN : terms.rates().get(0);
                lastNorm = (float) reply.gradientNorm();
            }
            return reply;
        } finally {
            endStep();
        }
    }

    /** Fetches the scores of the pending step, for someone who looks before it is made. */
    public synchronized void catchUp() {
        // Other ranks' totals come only with the step.
        if (scores.hasUnread() && ranks.size() == 1) {
            scores.creditTraining(remote().pending());
        }
    }

    @Override
    public int steps() {
        return counts.steps();
    }

    public int skippedSteps() {
        return counts.skipped();
    }

    /** Returns how many graphs Python has been sent. */
    public synchronized long graphsSent() {
        return replicas.executor().graphsSent();
    }

    @Override
    public Executor executor() {
        return replicas.executor();
    }

    @Override
    public List<HostArray> arrays() {
        return replicas.weights().arrays();
    }

    @Override
    public long revision() {
        return replicas.revision();
    }

    @Override
    public boolean synchronises() {
        return settings.synchronises();
    }

    @Override
    public synchronized void refresh() {
        if (replicas.hostIsStale()) {
            replicas.refresh();
            ending.noteRefreshed();
        }
    }

    public float lastRate() {
        return lastRate;
    }

    public float lastNorm() {
        return lastNorm;
    }

    @Override
    public synchronized void bringGradients() {
        if (gradients.areOnDevices() && isOpen()) {
            catchUp();
            gradients.take(remote(), replicas.weights());
            scores.endStep();
        }
    }

    @Override
    public synchronized void completeGradients() {
        if (gradients.areOfOwnRows() && isOpen()) {
            gradients.sendBack(replicas.weights());
        }
        bringGradients();
    }

    @Override
    public synchronized Double weighExactly(NDArray target) {
        if (rankCheck() == null) {
            return null;
        }
        try {
            RowFlow flow = new RowFlow(List.of(target));
            rankCheck.requireMean(flow, target);
            return gradients.weighPart(flow.rows(), replicas.weights());
        } catch (EngineException e) {
            throw droppingTheStep(e);
        }
    }

    /** Throws if a block's call in a loop by hand needs the rows of other ranks. */
    public synchronized void tryInLoop(RankCheck.Call call) {
        try {
            if (rankCheck() != null) {
                rankCheck.tryInLoop(call);
            }
        } catch (EngineException e) {
            throw droppingTheStep(e);
        }
    }

    @Override
    public synchronized void expectGradients(Set<Keeper> reached) {
        gradients.expect(reached, replicas.weights());
    }

    /** Sets what is done before another trainer takes the weights over. */
    public void beforeHandOver(Runnable action) {
        beforeHandOver = action;
    }

    @Override
    public void handOver() {
        beforeHandOver.run();
        ending.end(
                "Its block has been cleared, or taken over by a newer trainer. Use the newer one.");
    }

    /** Makes calls even on an interrupted thread. Returns false if Python is dead or stuck. */
    public boolean finish(Runnable calls) {
        return ending.finish(calls);
    }

    @Override
    public void close() {
        ending.end(
                "It is closed, or its model is. Make a new trainer; an open model keeps its"
                        + " weights.");
    }

    /** Returns where its graphs' inputs may stay between calls, or null if they are always sent. */
    Place placeOfInputs() {
        boolean takesTensors = ranks.size() == 1 && settings.engine().equals("PyTorch");
        return takesTensors ? settings.firstPlace() : null;
    }

    /** Counts the steps and the edits of weights by hand. */
    long updates() {
        return steps() + replicas.weights().edits();
    }

    void count(RemoteTrainer.Counts newer) {
        counts = newer;
    }

    void beforeRun() {
        requireOpen();
        replicas.sendEdits();
    }

    void afterRun(Goal goal, List<Total> totals) {
        if (goal != null && goal.target() == null) {
            scores.creditValidation(totals);
        } else if (goal != null) {
            gradients.noteBackward(goal.kind());
            if (!goal.scores().isEmpty()) {
                scores.batchTrained();
            }
            replicas.noteChange(); // Batch statistics move before any step.
        }
    }

    /** A failure on a device drops the pending step. One that was found beforehand leaves it. */
    void afterFailure(Goal goal, RuntimeException failure) {
        boolean fromPython =
                failure instanceof WorkerException
                        || failure instanceof DeviceException
                        || failure instanceof DataException;
        if (goal != null && fromPython && gradients.areOnDevices() && !remote().hasPending()) {
            endStep();
        }
    }

    void endStep() {
        scores.endStep();
        gradients.end(replicas.weights());
    }

    private EngineException droppingTheStep(EngineException refusal) {
        announce(refusal);
        endStep();
        return refusal;
    }

    private void requireBackward() {
        requireOpen();
        if (!replicas.haveStarted() && network.isInitialized()) {
            replicas.start(true); // The loop has called the block itself, and never the trainer.
        }
        if (!replicas.haveStarted()) {
            throw new GradientException(
                    "step() found no finished backward pass. Train on a batch first.", null);
        }
    }
}
