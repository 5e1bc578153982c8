package dev.trainbridge.djl;

import ai.djl.BaseModel;
import ai.djl.Device;
import ai.djl.MalformedModelException;
import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.training.Trainer;
import ai.djl.training.TrainingConfig;
import ai.djl.translate.Translator;
import ai.djl.util.PairList;
import ai.djl.util.Utils;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.internal.params.ParamsFile;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.internal.session.Inference;
import dev.trainbridge.internal.session.PretrainedFunction;
import dev.trainbridge.internal.session.Ranks;
import java.io.BufferedInputStream;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Stream;

/** A model of DJL's blocks, and the devices that its trainers and predictors have it on. */
final class DjlModel extends BaseModel {
    private final List<Training> inUse = new ArrayList<>();
    private final Inference inference = new Inference();
    // In DJL an optimizer's moments outlive its trainer, and go on in the next one.
    private Training resting;

    DjlModel(String name, NDManager manager) {
        super(name);
        this.manager = manager;
        manager.setName(name);
        dataType = DataType.FLOAT32;
        ((DjlManager) manager).ours().serveAModel();
        ((DjlManager) manager).ours().own(inference);
        // For a model that is closed only by its manager.
        manager.attachInternal(NDManager.nextUid(), this::leaveDevices);
    }

    @Override
    public void load(Path modelPath, String prefix, Map<String, ?> options)
            throws IOException, MalformedModelException {
        Path script = block == null ? Scripts.find(modelPath, prefix, modelName) : null;
        if (script != null) {
            if (Files.isRegularFile(modelPath)) {
                modelName = script.getFileName().toString().replaceFirst("\\.pt$", "");
            }
            loadScript(script, options);
            return;
        }
        if (holdsPretrained(modelPath, prefix == null ? modelName : prefix, options)) {
            loadPretrained(Utils.getNestedModelDir(modelPath), options);
            return;
        }
        requireBlock();
        if (Files.isRegularFile(modelPath)) {
            modelDir = modelPath.toAbsolutePath().getParent();
            readParameters(modelPath, options);
        } else if (Files.isDirectory(modelPath)) {
            setModelDir(modelPath);
            loadBlock(prefix == null ? modelName : prefix, options);
        } else {
            throw new FileNotFoundException(
                    "There is no " + modelPath + ". Name a .params file, or its folder.");
        }
    }

    @Override
    public void load(InputStream stream, Map<String, ?> options)
            throws IOException, MalformedModelException {
        Path script = block == null ? Scripts.keep(stream, manager) : null;
        if (script != null) {
            loadScript(script, options);
            return;
        }
        requireBlock();
        readParameters(stream, options);
    }

    @Override
    public void save(Path modelPath, String newModelName) throws IOException {
        if (block == null || !block.isInitialized()) {
            throw new IllegalStateException("The model has no weights to save. Train or load it.");
        }
        if (Ranks.isFollower()) {
            return;
        }
        String name = newModelName == null || newModelName.isEmpty() ? modelName : newModelName;
        if (Files.notExists(modelPath)) {
            Files.createDirectories(modelPath);
        }
        Path file = ParamsFile.next(modelPath, name, getProperty("Epoch"));
        ParamsFiles.write(file, name, this, inputsToSave());
        modelDir = modelPath.toAbsolutePath();
    }

    @Override
    public Trainer newTrainer(TrainingConfig config) {
        if (block == null) {
            throw new IllegalStateException("A trainer needs a block. Call Model.setBlock first.");
        }
        if (config.getDevices().length == 0) {
            throw new IllegalArgumentException("The list of devices is empty. Name at least one.");
        }
        // As in DJL, a script that is trained by itself is thawed.
        if (wasLoaded && !isPartlyThawed()) {
            block.freezeParameters(false, parameter -> !DjlNetwork.isStatistic(parameter));
        }
        wasLoaded = false;
        Faults.run(() -> PretrainedModel.allIn(block).forEach(PretrainedModel::bringThawed));
        for (var pair : config.getInitializers()) {
            if (pair.getKey() != null && pair.getValue() != null) {
                block.setInitializer(pair.getKey(), pair.getValue());
            }
        }
        return new DjlTrainer(this, config, acquire(Faults.asDjls(() -> Setup.of(config))));
    }

    @Override
    public <I, O> Predictor<I, O> newPredictor(Translator<I, O> translator, Device device) {
        return new DjlPredictor<>(this, translator, device, inference);
    }

    @Override
    public PairList<String, Shape> describeInput() {
        return firstCall().map(PythonModel.FirstCall::inputs).orElseGet(super::describeInput);
    }

    @Override
    public PairList<String, Shape> describeOutput() {
        return firstCall().map(PythonModel.FirstCall::outputs).orElseGet(super::describeOutput);
    }

    @Override
    public String[] getArtifactNames() {
        if (modelDir == null) {
            return new String[0];
        }
        try (Stream<Path> files = Files.walk(modelDir)) {
            return files.filter(Files::isRegularFile)
                    .map(file -> modelDir.relativize(file).toString())
                    .filter(name -> !name.endsWith(".params") && !name.endsWith(".pt"))
                    .toArray(String[]::new);
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    @Override
    public void close() {
        try {
            leaveDevices();
        } finally {
            super.close();
        }
    }

    @Override
    protected boolean readParameters(InputStream stream, Map<String, ?> options)
            throws IOException, MalformedModelException {
        try (InputStream buffered = new BufferedInputStream(stream)) {
            RecurrentOrder order = ParamsFiles.orderOf(buffered, block, options);
            super.readParameters(buffered, options);
            ParamsFiles.rearrange(this, order);
        }
        return true;
    }

    synchronized Training acquire(Setup setup) {
        Training training = resting;
        resting = null;
        if (training == null || !training.setup.equals(setup) || !training.session.isOpen()) {
            if (training != null) {
                if (training.setup.optimizer() == setup.optimizer()) {
                    training.shelveMoments();
                }
                training.close();
            }
            training = new Training(this, setup);
        }
        inUse.add(training);
        training.isInUse = true;
        return training;
    }

    synchronized void release(Training training) {
        if (inUse.remove(training)) {
            training.isInUse = false;
            boolean rests = training.holdsMoments() && training.session.isOpen();
            Training ending = rests ? resting : training;
            resting = rests ? training : resting;
            if (ending != null) {
                if (ending.holdsMoments()) {
                    ending.session.finish(ending::shelveMoments);
                }
                ending.close();
            }
        }
    }

    private synchronized void leaveDevices() {
        if (block != null) {
            PythonModel.closeAllWith(block, manager);
        }
        if (resting != null) {
            inUse.add(resting);
            resting = null;
        }
        inUse.forEach(Training::close);
        inUse.clear();
    }

    private PairList<String, Shape> inputsToSave() {
        try {
            inputData = block.describeInput();
        } catch (IllegalArgumentException e) {
            // A block that has only been loaded lacks its inputs' names, which its file had.
            if (inputData == null) {
                throw e;
            }
        }
        return inputData;
    }

    private void loadScript(Path file, Map<String, ?> options)
            throws IOException, MalformedModelException {
        if (options != null && options.get("extraFiles") instanceof String names) {
            properties.putAll(Scripts.extraFiles(file, names));
        }
        Block script =
                Faults.asDjls(
                        () -> new PythonModel(RemoteBlock.Kind.SCRIPT, file.toString(), Map.of()));
        Faults.run(() -> script.initialize(manager, dataType));
        script.freezeParameters(true);
        if (isToBeTrained(options)) { // Also those that were saved frozen, as in DJL.
            script.freezeParameters(
                    false,
                    parameter ->
                            !DjlNetwork.isStatistic(parameter)
                                    && parameter.getArray().getDataType().isFloating());
        }
        modelDir = file.getParent();
        block = script;
        wasLoaded = true;
    }

    /** A folder may also hold what {@link #save} has written, and either may be the newer. */
    private boolean holdsPretrained(Path path, String name, Map<String, ?> options)
            throws IOException, MalformedModelException {
        if (!Files.isDirectory(path)
                || !PretrainedModel.isSavedIn(Utils.getNestedModelDir(path))
                || block != null && !(block instanceof PretrainedModel)
                || options != null && options.containsKey("epoch")) {
            return false;
        }
        if (Utils.getCurrentEpoch(path, name) >= 0) {
            throw new MalformedModelException(
                    path
                            + " holds both a Hugging Face model and .params files. For the first,"
                            + " call Trainbridge.fromPretrained. For one of the others, set the"
                            + " block, and name the file or give the option \"epoch\".");
        }
        return true;
    }

    /** Other options are not passed on, since a folder's serving.properties can set any. */
    private void loadPretrained(Path folder, Map<String, ?> options)
            throws MalformedModelException {
        Map<String, ?> given = options == null ? Map.of() : options;
        String present = block instanceof PretrainedModel earlier ? earlier.task() : null;
        String task = Objects.toString(given.get("task"), present);
        Map<String, ?> type = Map.of("dtype", Objects.toString(given.get("dtype"), "float32"));
        PretrainedFunction loaded =
                Faults.asDjls(() -> new PretrainedFunction(folder.toString(), task, type));
        if (block instanceof PretrainedModel earlier) {
            earlier.become(
                    loaded,
                    manager,
                    "That folder has other parameters than the model's block, as an adapter and a"
                            + " whole model do. Give it to Trainbridge.fromPretrained.");
        } else {
            Block pretrained = new PretrainedModel(loaded);
            wasLoaded = !isToBeTrained(options);
            if (wasLoaded) {
                pretrained.freezeParameters(true);
            }
            Faults.run(() -> pretrained.initialize(manager, dataType));
            block = pretrained;
        }
        modelDir = folder;
    }

    /** Tells whether the program has chosen which of a pretrained model's parameters learn. */
    private boolean isPartlyThawed() {
        return block instanceof PretrainedModel
                && block.getParameters().values().stream().anyMatch(Parameter::requiresGradient);
    }

    private Optional<PythonModel.FirstCall> firstCall() {
        return Optional.ofNullable(block instanceof PythonModel python ? python.firstCall() : null);
    }

    private static boolean isToBeTrained(Map<String, ?> options) {
        return options != null && Boolean.parseBoolean(String.valueOf(options.get("trainParam")));
    }

    private void requireBlock() throws MalformedModelException {
        if (block == null) {
            throw new MalformedModelException(
                    "There is no TorchScript file or Hugging Face model to load, and a .params file"
                            + " holds no layers. Call setBlock first, or give Criteria optBlock."
                            + " MXNet's symbol files cannot be loaded.");
        }
    }
}
