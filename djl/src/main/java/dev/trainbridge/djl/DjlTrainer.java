package dev.trainbridge.djl;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.ParameterStore;
import ai.djl.training.Trainer;
import ai.djl.training.TrainingConfig;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.LoggingTrainingListener;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.translate.TranslateException;
import ai.djl.util.Pair;
import dev.trainbridge.djl.array.Pitfalls;
import dev.trainbridge.internal.SavedState;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.session.LossKind;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Function;
import java.util.stream.Stream;

/**
 * A trainer that shows DJL one device, so that DJL never splits a batch. The whole batch is
 * recorded, and our step shares out its rows. Calls from several threads take turns.
 */
final class DjlTrainer extends Trainer {
    private static final StackWalker STACK =
            StackWalker.getInstance(StackWalker.Option.RETAIN_CLASS_REFERENCE);

    final int batchesPerStep;
    final int maxSteps;
    final PythonListeners extras;

    private final DjlModel model;
    private final Listeners listeners;
    private final LastBatch lastBatch = new LastBatch();
    private final AtomicBoolean closed = new AtomicBoolean();
    private final LossKind lossKind =
            new LossKind(this::scalarLoss, () -> new SavedState(Stream.of(getLoss()), Loss.class));
    private volatile LossKind.Turn turn; // Null unless the batches of this step are several.
    private Training training;
    private volatile BatchCollector batch;

    DjlTrainer(DjlModel model, TrainingConfig config, Training training) {
        this(model, config, training, new Listeners(config.getTrainingListeners()));
    }

    private DjlTrainer(
            DjlModel model, TrainingConfig config, Training training, Listeners listeners) {
        super(model, shown(config, listeners));
        this.model = model;
        this.training = training;
        this.listeners = listeners;
        batchesPerStep = config instanceof TrainbridgeConfig ours ? ours.batchesPerStep : 1;
        maxSteps = config instanceof TrainbridgeConfig ours ? ours.maxSteps : 0;
        extras = openExtras(config);
        Pitfalls.warnAgain();
        listeners.begin(config instanceof TrainbridgeConfig ? extras::noteEpoch : null);
        notifyListeners(listener -> listener.onTrainingBegin(this));
    }

    @Override
    public void initialize(Shape... shapes) {
        Block block = model.getBlock();
        // DJL finds a lambda's output shapes by running it, on whole batches of zeros.
        Recording.sparingly(
                () -> block.initialize(model.getNDManager(), model.getDataType(), shapes));
        for (Pair<String, Parameter> pair : block.getParameters()) {
            if (!pair.getValue().isInitialized()) {
                throw new IllegalStateException(
                        "The parameter "
                                + pair.getKey()
                                + " was given no values. See that initializeChildBlocks reaches"
                                + " its block.");
            }
        }
        training().load();
    }

    /** Only the listener that logs their number is told of all the GPUs. */
    @Override
    public Device[] getDevices() {
        if (STACK.getCallerClass() != LoggingTrainingListener.class) {
            return super.getDevices();
        }
        Device[] gpus =
                training().setup.devices().stream()
                        .filter(dev.trainbridge.Device::isGpu)
                        .map(device -> Device.gpu(device.getDeviceId()))
                        .toArray(Device[]::new);
        return gpus.length == 0 ? new Device[] {Device.cpu()} : gpus;
    }

    @Override
    public Iterable<Batch> iterateDataset(Dataset dataset) throws IOException, TranslateException {
        boolean needsOurFit = batchesPerStep > 1 || maxSteps > 0 || extras.averages();
        if (needsOurFit && STACK.walk(DjlTrainer::isCalledByDjlsFit)) {
            throw new UnsupportedOperationException(
                    "EasyTrain.fit would pass over optAccumulate, optMaxSteps and optWeightAverage."
                            + " Call Trainbridge.fit, with the same arguments.");
        }
        return lastBatch.noting(super.iterateDataset(dataset));
    }

    @Override
    public GradientCollector newGradientCollector() {
        if (STACK.getCallerClass() != EasyTrain.class) {
            return new DjlCollector();
        }
        BatchCollector collector =
                new BatchCollector(
                        listeners.updateEvaluators() ? getEvaluators() : List.of(),
                        lossKind,
                        turn);
        listeners.noteBatch(collector.recording());
        batch = collector;
        return collector;
    }

    @Override
    public NDList forward(NDList input) {
        return timed(input, store -> model.getBlock().forward(store, input, true));
    }

    @Override
    public NDList forward(NDList data, NDList labels) {
        Recording recording = Recording.current();
        if (Recording.isDifferentiating()) {
            recording.markRows(Across.ours(withRowsOf(data, labels)));
        }
        NDList outputs = timed(data, store -> model.getBlock().forward(store, data, labels, null));
        BatchCollector collector = batch;
        if (collector != null && collector.recording() == recording) {
            collector.note(data, labels, outputs);
            training().session.notePass(Across.ours(outputs));
        }
        return outputs;
    }

    @Override
    public NDList evaluate(NDList input) {
        if (model.getBlock() instanceof PretrainedModel block && block.needsLabels(input)) {
            NDArray labels = lastBatch.labelsOf(input);
            if (labels != null) {
                NDList all = new NDList(input).addAll(new NDList(labels));
                return training().pass(all, s -> block.forwardWith(s, input, labels, false));
            }
        }
        return training().pass(input, s -> model.getBlock().forward(s, input, false));
    }

    @Override
    public void step() {
        long begin = System.nanoTime();
        extras.step();
        addMetric("step", begin);
    }

    @Override
    public void close() {
        if (closed.compareAndSet(false, true)) {
            try (extras) {
                super.close();
            } finally {
                model.release(training);
            }
        }
    }

    /** Makes one step of these batches, as if they were one. */
    void stepOn(List<Batch> batches) {
        turn = batches.size() > 1 ? LossKind.Turn.FIRST_OF_SEVERAL : null;
        try {
            for (Batch each : batches) {
                EasyTrain.trainBatch(this, each);
                turn = LossKind.Turn.LATER_IN_STEP;
            }
        } finally {
            turn = null;
        }
        step();
    }

    /** Returns the model on this trainer's devices, which it takes back if it has lost them. */
    synchronized Training training() {
        if (!getManager().isOpen()) {
            throw new IllegalStateException(
                    "This trainer is closed, or its model is. Make a new one; an open model keeps"
                            + " its weights.");
        }
        if (!training.session.isOpen()) {
            model.release(training);
            training = model.acquire(training.setup);
        }
        return training;
    }

    private PythonListeners openExtras(TrainingConfig config) {
        try {
            return new PythonListeners(config, training.session, this::training);
        } catch (RuntimeException e) {
            closed.set(true);
            getManager().close();
            model.release(training);
            throw e;
        }
    }

    private NDList timed(NDList data, Function<ParameterStore, NDList> forward) {
        long begin = System.nanoTime();
        try {
            Training current = training();
            // The block would do this itself, but only after the devices had started without it.
            if (current.network.entries().isEmpty() && !model.getBlock().isInitialized()) {
                model.getBlock()
                        .initialize(model.getNDManager(), model.getDataType(), data.getShapes());
                current.load();
            }
            return current.pass(data, forward);
        } finally {
            addMetric("forward", begin);
        }
    }

    /** Its arrays close with the predictions' manager. */
    private HostArray scalarLoss(
            dev.trainbridge.ndarray.NDList labels, dev.trainbridge.ndarray.NDList predictions) {
        NDManager scratch = getManager().newSubManager();
        ((Manager) predictions.getManager()).own(scratch::close);
        NDList given = Across.djls(labels, scratch, scratch.getDevice());
        NDArray loss =
                getLoss().evaluate(given, Across.djls(predictions, scratch, scratch.getDevice()));
        return Across.ours(loss.isScalar() ? loss : loss.sum());
    }

    private static boolean isCalledByDjlsFit(Stream<StackWalker.StackFrame> frames) {
        return frames.skip(1)
                .limit(1)
                .anyMatch(
                        frame ->
                                frame.getDeclaringClass() == EasyTrain.class
                                        && frame.getMethodName().equals("fit"));
    }

    private static NDList withRowsOf(NDList data, NDList labels) {
        NDList found = new NDList();
        if (labels != null && !data.isEmpty() && !data.head().isScalar()) {
            for (NDArray label : labels) {
                if (!label.isScalar() && label.size(0) == data.head().size(0)) {
                    found.add(label);
                }
            }
        }
        return found;
    }

    private static TrainingConfig shown(TrainingConfig config, Listeners listeners) {
        DefaultTrainingConfig shown =
                new DefaultTrainingConfig(config.getLossFunction()) {
                    @Override
                    public List<TrainingListener> getTrainingListeners() {
                        return listeners;
                    }
                };
        return shown.optDevices(new Device[] {config.getDevices()[0]})
                .optOptimizer(null)
                .optExecutorService(config.getExecutorService())
                .addEvaluators(TokenAccuracy.replacing(config));
    }
}
