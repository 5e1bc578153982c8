package dev.trainbridge.training;

import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.CheckpointException;
import dev.trainbridge.engine.GradientException;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.fit.LastFit;
import dev.trainbridge.internal.fit.Plan;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.internal.training.Batches;
import dev.trainbridge.internal.training.EngineModel;
import dev.trainbridge.internal.training.RunLog;
import dev.trainbridge.metric.Metrics;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.listener.EpochTrainingListener;
import dev.trainbridge.training.listener.EvaluatorTrainingListener;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.translate.TranslateException;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;
import java.util.stream.Stream;

/**
 * Trains a model on several devices, with the update that one device would make.
 *
 * <p>Any thread may call it: calls take turns, and share one pending step. After {@link #close}
 * they throw {@link IllegalStateException}, and the model holds the trained weights.
 */
public class Trainer implements AutoCloseable {
    private final Model model;
    private final Loss loss;
    private final Device[] devices;
    private final List<Evaluator> evaluators;
    private final List<TrainingListener> listeners;
    private final ExecutorService executorService;
    private final Plan plan;
    private final Batches batches;
    private final Session session;
    private final RunLog log;
    private final AtomicReference<LastFit> lastFit = new AtomicReference<>();
    private final Manager manager;
    private final AtomicBoolean closed = new AtomicBoolean();
    private volatile Metrics metrics;
    private volatile Thread fitting;

    static {
        Access.LOG.grant(Trainer::log);
    }

    @SuppressWarnings("this-escape") // Listeners are told last, when all is set.
    public Trainer(Model model, TrainingConfig trainingConfig) {
        if (model.getBlock() == null || trainingConfig.getLossFunction() == null) {
            throw new IllegalStateException(
                    "A trainer needs a block and a loss. Call Model.setBlock, and give the config a"
                            + " loss.");
        }
        this.model = model;
        loss = trainingConfig.getLossFunction();
        listeners = List.copyOf(trainingConfig.getTrainingListeners());
        executorService = trainingConfig.getExecutorService();
        evaluators =
                Stream.concat(trainingConfig.getEvaluators().stream(), Stream.of(loss))
                        .distinct()
                        .toList();
        DefaultTrainingConfig ours =
                trainingConfig instanceof DefaultTrainingConfig config ? config : null;
        plan = ours == null ? Plan.BY_EPOCHS : ours.plan();
        devices =
                ours == null || ours.namesDevices()
                        ? trainingConfig.getDevices()
                        : EngineModel.defaultDevices(model);
        trainingConfig
                .getInitializers()
                .forEach(pair -> model.getBlock().setInitializer(pair.getKey(), pair.getValue()));

        // As in DJL, evaluators are computed only if a listener keeps their accumulators.
        boolean measured = listeners.stream().anyMatch(EvaluatorTrainingListener.class::isInstance);
        List<Evaluator> selfKept =
                evaluators.stream()
                        .filter(evaluator -> measured && Access.LEDGER.of(evaluator).isUnused())
                        .toList();
        List<Evaluator> scored =
                Stream.concat(
                                Stream.of(loss),
                                evaluators.stream()
                                        .filter(
                                                evaluator ->
                                                        measured && !selfKept.contains(evaluator)))
                        .distinct()
                        .toList();
        batches =
                new Batches(
                        model,
                        List.of(devices),
                        Access.RULE.of(trainingConfig.getOptimizer()),
                        scored,
                        selfKept,
                        ours == null ? Map.of() : Map.copyOf(ours.options()));
        session = batches.session();
        log = new RunLog(batches, model);
        manager = (Manager) model.getNDManager().newSubManager();
        manager.own(session);
        notifyListeners(listener -> listener.onTrainingBegin(this));
    }

    /** Draws the weights for inputs of these shapes. Otherwise the first batch does so. */
    public void initialize(Shape... shapes) {
        batches.initialize(shapes);
    }

    /**
     * Returns one pass over a data set, or in a job this rank's part. Close each batch after use.
     */
    public Iterable<Batch> iterateDataset(Dataset dataset) throws IOException, TranslateException {
        if (getWorldSize() > 1 && dataset instanceof RandomAccessDataset records) {
            records.prepare();
            return () -> timed(Access.RECORDS.of(records).pass(manager, session.ranks()));
        }
        Iterable<Batch> pass = dataset.getData(manager, executorService);
        return () -> timed(pass.iterator());
    }

    /**
     * Checks the pending gradients, and updates the weights.
     *
     * @throws GradientException if no batch is pending, or the gradients are not finite, or they
     *     are all zero and always have been
     */
    public void step() {
        stepAs(Thread.currentThread() == fitting);
    }

    /** Steps for a fit, which has more batches to come if this one teaches nothing. */
    void stepPatiently() {
        fitting = Thread.currentThread();
        try {
            step(); // A subclass may have overridden it.
        } finally {
            fitting = null;
        }
    }

    private void stepAs(boolean patient) {
        long begin = System.nanoTime();
        Metrics kept = metrics;
        List<Double> seconds = batches.step(kept != null, patient);
        for (int i = 0; i < seconds.size(); i++) {
            String part = i == 0 ? "reduce" : i == 1 ? "update" : "compute_" + (i - 2);
            kept.addMetric(part, Math.round(1e9 * seconds.get(i)));
        }
        addMetric("step", begin);
    }

    /** Starts to record this thread's operations, for a loop that is written by hand. */
    public GradientCollector newGradientCollector() {
        return manager.getEngine().newGradientCollector();
    }

    /**
     * Returns the block's outputs in training mode. Their rows are shared out among the devices.
     */
    public NDList forward(NDList input) {
        return timedForward(input, null);
    }

    /** Does the same for a block that takes the labels too. */
    public NDList forward(NDList data, NDList labels) {
        return timedForward(data, labels);
    }

    /** Returns the block's outputs in inference mode, computed on all the devices. */
    public NDList evaluate(NDList input) {
        NDList outputs = batches.forward(input, null, false);
        if (!Recording.isDifferentiating()) {
            outputs.forEach(output -> HostArray.of(output).moveTo(input.getManager()));
        }
        return outputs;
    }

    /**
     * Writes a checkpoint for either engine and any devices: the weights, and the state of the
     * optimizer, its schedule and dropout. A failure leaves an earlier file whole.
     */
    public void save(Path file) {
        log.save(RemoteTrainer.Destination.file(file), Map.of());
    }

    /**
     * Reads a checkpoint, or a plain safetensors file of weights, and drops any pending step.
     *
     * @throws CheckpointException if the file is damaged or does not fit, which changes nothing
     */
    public void load(Path file) {
        log.load(file, false, false);
    }

    /** Reads only the weights of a checkpoint, whatever optimizer it was saved with. */
    public void loadWeights(Path file) {
        log.load(file, true, false);
    }

    /**
     * Writes the block as ONNX, from an example of its input. The number of rows is left free, and
     * so is the length of a sequence if the block takes any.
     */
    public void export(Path file, NDList example) {
        batches.export(file, example);
    }

    /** Returns how many steps {@link DefaultTrainingConfig#optSkipNonFinite} has dropped. */
    public int getSkippedSteps() {
        return session.skippedSteps();
    }

    /** Returns the last step's learning rate, or the first parameter's. It is NaN before that. */
    public float getLearningRate() {
        return session.lastRate();
    }

    /** Returns the Euclidean norm of the last step's gradients, before any clipping, or NaN. */
    public float getGradientNorm() {
        return session.lastNorm();
    }

    /** Returns what the epoch and evaluator listeners have recorded. */
    public TrainingResult getTrainingResult() {
        TrainingResult result = new TrainingResult();
        for (TrainingListener listener : listeners) {
            if (listener instanceof EpochTrainingListener epochs) {
                result.setEpoch(epochs.getNumEpochs());
            } else if (listener instanceof EvaluatorTrainingListener evaluations) {
                result.setEvaluations(evaluations.getLatestEvaluations());
            }
        }
        return result;
    }

    public final void notifyListeners(Consumer<TrainingListener> listenerConsumer) {
        listeners.forEach(listenerConsumer);
    }

    /** Returns this process's number in a job, such as torchrun starts, or 0. */
    public int getRank() {
        return session.ranks().rank();
    }

    /** Returns how many processes train this model together. */
    public int getWorldSize() {
        return session.ranks().size();
    }

    public Model getModel() {
        return model;
    }

    public Loss getLoss() {
        return loss;
    }

    /** Returns the evaluators, with the loss last. */
    public List<Evaluator> getEvaluators() {
        return evaluators;
    }

    public Device[] getDevices() {
        return devices.clone();
    }

    public Optional<ExecutorService> getExecutorService() {
        return Optional.ofNullable(executorService);
    }

    /** Returns a manager that closes with the trainer. */
    public NDManager getManager() {
        return manager;
    }

    public Metrics getMetrics() {
        return metrics;
    }

    /**
     * Has nanoseconds recorded for each step, under "data", "compute_0" and so on for each device,
     * "reduce" and "update", and for whole calls under "train", "step" and "validate".
     */
    public void setMetrics(Metrics metrics) {
        this.metrics = metrics;
    }

    /** Records the nanoseconds since a reading of {@code System.nanoTime}, if metrics are kept. */
    public void addMetric(String metricName, long begin) {
        Metrics kept = metrics;
        if (kept != null) {
            kept.addMetric(metricName, System.nanoTime() - begin);
        }
    }

    /** Drops any pending step, brings the weights home to the model, and frees the devices. */
    @Override
    public void close() {
        if (closed.compareAndSet(false, true)) {
            try {
                notifyListeners(listener -> listener.onTrainingEnd(this));
            } finally {
                manager.close();
            }
        }
    }

    Session session() {
        return session;
    }

    Batches batches() {
        return batches;
    }

    RunLog log() {
        return log;
    }

    AtomicReference<LastFit> lastFit() {
        return lastFit;
    }

    Plan plan() {
        return plan;
    }

    private NDList timedForward(NDList data, NDList labels) {
        long begin = System.nanoTime();
        NDList outputs = batches.forward(data, labels, true);
        addMetric("forward", begin);
        return outputs;
    }

    private Iterator<Batch> timed(Iterator<Batch> source) {
        return new Iterator<>() {
            @Override
            public boolean hasNext() {
                return source.hasNext();
            }

            @Override
            public Batch next() {
                long begin = System.nanoTime();
                Batch batch = source.next();
                addMetric("data", begin);
                return batch;
            }
        };
    }
}
