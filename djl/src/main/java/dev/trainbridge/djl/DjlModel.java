package dev.trainbridge.djl;

import ai.djl.BaseModel;
import ai.djl.Device;
import ai.djl.MalformedModelException;
import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.nn.Block;
import ai.djl.training.Trainer;
import ai.djl.training.TrainingConfig;
import ai.djl.translate.Translator;
import ai.djl.util.Utils;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.session.Inference;
import dev.trainbridge.internal.session.Ranks;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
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
        Path script = block == null ? scriptIn(modelPath, prefix) : null;
        if (script != null) {
            loadScript(script, options);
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
        requireBlock();
        readParameters(stream, options);
    }

    @Override
    public void save(Path modelPath, String newModelName) throws IOException {
        if (!Ranks.isFollower()) {
            super.save(modelPath, newModelName);
        }
    }

    @Override
    public Trainer newTrainer(TrainingConfig config) {
        if (block == null) {
            throw new IllegalStateException("A trainer needs a block. Call Model.setBlock first.");
        }
        if (config.getDevices().length == 0) {
            throw new IllegalArgumentException("The list of devices is empty. Name at least one.");
        }
        if (wasLoaded) { // As in DJL, a script that is trained by itself is thawed.
            block.freezeParameters(false, parameter -> !DjlNetwork.isStatistic(parameter));
            wasLoaded = false;
        }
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
        if (!super.readParameters(stream, options)) {
            throw new MalformedModelException(
                    "That is not a .params file that DJL's Model.save has written.");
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
        return training;
    }

    synchronized void release(Training training) {
        if (inUse.remove(training)) {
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

    /** Returns the TorchScript file that a path is or holds, or null. */
    private Path scriptIn(Path path, String prefix) {
        Path folder = Files.isDirectory(path) ? Utils.getNestedModelDir(path) : path;
        Stream<String> stems =
                prefix != null
                        ? Stream.of(prefix)
                        : Stream.of(modelName, String.valueOf(folder.getFileName()), "model");
        return Stream.concat(
                        Stream.of(path),
                        stems.map(stem -> folder.resolve(stem.replaceFirst("\\.pt$", "") + ".pt")))
                .filter(file -> file.toString().endsWith(".pt") && Files.isRegularFile(file))
                .findFirst()
                .orElse(null);
    }

    private void loadScript(Path file, Map<String, ?> options) {
        Path absolute = file.toAbsolutePath();
        Map<String, ?> arguments = Map.of("f", absolute.toString(), "map_location", "cpu");
        Block script = Trainbridge.fromPython("torch.jit:load", arguments);
        Faults.run(() -> script.initialize(manager, dataType));
        if (options == null || !Boolean.parseBoolean(String.valueOf(options.get("trainParam")))) {
            script.freezeParameters(true);
        }
        modelDir = absolute.getParent();
        block = script;
        wasLoaded = true;
    }

    private void requireBlock() throws MalformedModelException {
        if (block == null) {
            throw new MalformedModelException(
                    "There is no TorchScript file to load, and a .params file holds no layers. Call"
                            + " setBlock first, or give Criteria optBlock. MXNet's symbol files"
                            + " cannot be loaded.");
        }
    }
}
