package dev.trainbridge.training;

import dev.trainbridge.Device;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.fit.Plan;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.initializer.Initializer;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.util.PairList;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.ForkJoinPool;
import java.util.function.Predicate;

/** A loss, with Adam on every GPU or else the CPU unless told otherwise. Not thread-safe. */
public class DefaultTrainingConfig implements TrainingConfig {
    static {
        Access.OPTIONS.grant(DefaultTrainingConfig::options);
    }

    private final Loss loss;
    private final PairList<Initializer, Predicate<Parameter>> initializers = new PairList<>();
    private final List<Evaluator> evaluators = new ArrayList<>();
    private final List<TrainingListener> listeners = new ArrayList<>();
    private final Map<String, Object> options = new HashMap<>();
    private Optimizer optimizer = Optimizer.adam().build();
    private Device[] devices;
    private ExecutorService executorService;
    private int maxSteps;
    private int validateEvery;
    private int batchesPerStep = 1;
    private String monitor;
    private boolean maximize;
    private boolean strictResume = true;

    public DefaultTrainingConfig(Loss loss) {
        this.loss = loss;
    }

    public DefaultTrainingConfig optInitializer(Initializer initializer, Parameter.Type type) {
        return optInitializer(initializer, parameter -> parameter.getType() == type);
    }

    public DefaultTrainingConfig optInitializer(Initializer initializer, String name) {
        return optInitializer(initializer, parameter -> parameter.getName().equals(name));
    }

    /** Sets how the matching parameters start. Where several match, the last one wins. */
    public DefaultTrainingConfig optInitializer(
            Initializer initializer, Predicate<Parameter> predicate) {
        initializers.add(initializer, predicate);
        return this;
    }

    public DefaultTrainingConfig optDevices(Device[] devices) {
        this.devices = devices == null ? null : devices.clone();
        return this;
    }

    public DefaultTrainingConfig optOptimizer(Optimizer optimizer) {
        this.optimizer = optimizer;
        return this;
    }

    public DefaultTrainingConfig optExecutorService() {
        return optExecutorService(ForkJoinPool.commonPool());
    }

    /** Accepts an executor and offers it to data sets. The device threads are the trainer's own. */
    public DefaultTrainingConfig optExecutorService(ExecutorService executorService) {
        this.executorService = executorService;
        return this;
    }

    /** Makes all-zero gradients an error on every step, and not only until one has had others. */
    public DefaultTrainingConfig optStrictGradients(boolean strict) {
        options.put("strict_gradients", strict);
        return this;
    }

    /** Skips and counts a step whose gradients are not finite, in place of throwing. */
    public DefaultTrainingConfig optSkipNonFinite(boolean skip) {
        options.put("skip_non_finite", skip);
        return this;
    }

    /** Scales each step's gradients down, together, until their Euclidean norm is at most this. */
    public DefaultTrainingConfig optClipGradNorm(float norm) {
        options.put("clip_norm", norm);
        return this;
    }

    /**
     * Computes in "fp32", or on PyTorch in "bf16" or "fp16" where that is safe. Weights keep their
     * type.
     */
    public DefaultTrainingConfig optPrecision(String precision) {
        options.put("precision", precision);
        return this;
    }

    /** Captures as CUDA graphs all recurring steps, or none. By default, those that are safe. */
    public DefaultTrainingConfig optGraphs(boolean graphs) {
        options.put("graphs", graphs);
        return this;
    }

    /**
     * With false, BatchNorm takes its statistics from a device's rows, not the whole batch. The
     * default is the property trainbridge.syncBatchNorm, or else true.
     */
    public DefaultTrainingConfig optSyncBatchNorm(boolean sync) {
        options.put("sync_batch_norm", sync);
        return this;
    }

    /**
     * With "auto" a batch is split only where that gives one device's result. With "always" a
     * Python block, or a rank, sees only its own rows even if it mixes them. The default is the
     * property trainbridge.split, or else "auto".
     */
    public DefaultTrainingConfig optSplit(String split) {
        options.put("split", split);
        return this;
    }

    /** Sets how long another rank of a job may be silent. The default is ten minutes. */
    public DefaultTrainingConfig optRankTimeout(Duration timeout) {
        options.put("rank_timeout", timeout.toMillis() / 1000.0);
        return this;
    }

    /** Ends {@link EasyTrain#fit} after so many updates, unless its epochs run out first. */
    public DefaultTrainingConfig optMaxSteps(int steps) {
        maxSteps = (int) Settings.positive("optMaxSteps", steps);
        return this;
    }

    /** Has so many updates take an epoch's place, for validation, listeners and checkpoints. */
    public DefaultTrainingConfig optValidateEvery(int steps) {
        validateEvery = (int) Settings.positive("optValidateEvery", steps);
        return this;
    }

    /** Has {@link EasyTrain#fit} add up so many batches for a step, or what an epoch has left. */
    public DefaultTrainingConfig optAccumulate(int batches) {
        batchesPerStep = (int) Settings.positive("optAccumulate", batches);
        return this;
    }

    /** Names the result, such as validate_Accuracy, that chooses a fit's best checkpoint. */
    public DefaultTrainingConfig optMonitor(String result, boolean maximize) {
        monitor = result;
        this.maximize = maximize;
        return this;
    }

    /**
     * False lets a fit go on from a folder whose run had other data, validation or loss, or cannot
     * be taken up exactly. That run's models are then kept in a subfolder.
     */
    public DefaultTrainingConfig optStrictResume(boolean strict) {
        strictResume = strict;
        return this;
    }

    public DefaultTrainingConfig addEvaluator(Evaluator evaluator) {
        evaluators.add(evaluator);
        return this;
    }

    public <T extends Evaluator> DefaultTrainingConfig addEvaluators(Collection<T> evaluators) {
        this.evaluators.addAll(evaluators);
        return this;
    }

    public DefaultTrainingConfig addTrainingListeners(TrainingListener... listeners) {
        Collections.addAll(this.listeners, listeners);
        return this;
    }

    @Override
    public Device[] getDevices() {
        return devices == null ? Engine.getInstance().getDevices() : devices.clone();
    }

    @Override
    public PairList<Initializer, Predicate<Parameter>> getInitializers() {
        return initializers;
    }

    @Override
    public Optimizer getOptimizer() {
        return optimizer;
    }

    @Override
    public Loss getLossFunction() {
        return loss;
    }

    @Override
    public ExecutorService getExecutorService() {
        return executorService;
    }

    @Override
    public List<Evaluator> getEvaluators() {
        return evaluators;
    }

    @Override
    public List<TrainingListener> getTrainingListeners() {
        return listeners;
    }

    boolean namesDevices() {
        return devices != null;
    }

    Plan plan() {
        return new Plan(maxSteps, validateEvery, batchesPerStep, monitor, maximize, strictResume);
    }

    Map<String, Object> options() {
        return options;
    }
}
