package dev.trainbridge.internal.training;

import dev.trainbridge.Device;
import dev.trainbridge.MalformedModelException;
import dev.trainbridge.Model;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Keeper;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.files.Home;
import dev.trainbridge.internal.params.ParamsFile;
import dev.trainbridge.internal.remote.RemoteEngine;
import dev.trainbridge.internal.session.Network;
import dev.trainbridge.internal.session.Ranks;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.nn.Block;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.TrainingConfig;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.ConcurrentHashMap;

/** The model behind {@link Model#newInstance}. */
public final class EngineModel implements Model {
    private final String name;
    private final Device device;
    private final Manager manager;
    private final Map<String, String> properties = new ConcurrentHashMap<>();
    private Block block;
    private DataType dataType = DataType.FLOAT32;

    /** Loads the engine now, so that a missing one is reported where it was asked for. */
    public EngineModel(String name, Engine engine, Device device) {
        new RemoteEngine(engine.getEngineName()).load();
        this.name = name;
        this.device = device;
        manager = new Manager(engine, null);
        manager.serveAModel();
    }

    /** Returns the device that the model was made for, else the engine's. */
    public static Device[] defaultDevices(Model model) {
        if (model instanceof EngineModel ours && ours.device != null) {
            return new Device[] {ours.device};
        }
        return model.getNDManager().getEngine().getDevices();
    }

    @Override
    public String getName() {
        return name;
    }

    @Override
    public Block getBlock() {
        return block;
    }

    @Override
    public void setBlock(Block block) {
        this.block = block;
    }

    @Override
    public NDManager getNDManager() {
        return manager;
    }

    @Override
    public DataType getDataType() {
        return dataType;
    }

    @Override
    public void setDataType(DataType dataType) {
        if (!dataType.isFloating()) {
            throw new IllegalArgumentException(
                    "Weights cannot be " + dataType + ". Use FLOAT32 or FLOAT64.");
        }
        this.dataType = dataType;
    }

    @Override
    public String getProperty(String key) {
        return properties.get(key);
    }

    @Override
    public void setProperty(String key, String value) {
        properties.put(key, value);
    }

    @Override
    public Map<String, String> getProperties() {
        return properties;
    }

    @Override
    public void save(Path modelPath, String newModelName) throws IOException {
        if (block == null || !block.isInitialized()) {
            throw new IllegalStateException("The model has no weights to save. Train or load it.");
        }
        if (Ranks.isFollower()) {
            return;
        }
        String prefix = newModelName == null || newModelName.isEmpty() ? name : newModelName;
        Path folder = Home.expand(modelPath);
        Path file = ParamsFile.next(folder, prefix, getProperty("Epoch"));
        if (!Files.isDirectory(folder)) {
            Files.createDirectories(folder);
        }
        try {
            whileStill(
                    new BlockNetwork(this).weights().stream().map(Network.Weight::array).toList(),
                    () -> write(file, prefix));
        } catch (UncheckedIOException e) {
            throw e.getCause();
        }
    }

    @Override
    public void load(Path modelPath, String prefix, Map<String, ?> options)
            throws IOException, MalformedModelException {
        requireBlock();
        Path file = Home.expand(modelPath);
        if (!Files.isRegularFile(file)) {
            String stem = prefix == null ? name : prefix;
            Object wanted = options == null ? null : options.get("epoch");
            int epoch =
                    wanted == null
                            ? ParamsFile.lastEpoch(file, stem)
                            : Integer.parseInt(wanted.toString());
            file = ParamsFile.path(file, stem, Math.max(epoch, 0));
        }
        if (!Files.isRegularFile(file)) {
            throw new FileNotFoundException(
                    "There is no "
                            + file
                            + ". Check the folder, and the name that it was saved under.");
        }
        ParamsFile.read(Files.newInputStream(file), file.toString(), this, options);
    }

    @Override
    public void load(InputStream is) throws IOException, MalformedModelException {
        requireBlock();
        ParamsFile.read(is, "The stream", this, null);
    }

    @Override
    public Trainer newTrainer(TrainingConfig trainingConfig) {
        return new Trainer(this, trainingConfig);
    }

    @Override
    public void close() {
        if (block != null) {
            PythonBlock.closeAllWith(block, manager);
        }
        manager.close();
    }

    private void requireBlock() {
        if (block == null) {
            throw new IllegalStateException(
                    "A .params file holds no layers. Call setBlock before load.");
        }
    }

    /** Runs something while no trainer of these arrays can step. */
    private static void whileStill(List<HostArray> arrays, Runnable action) {
        Runnable locked = action;
        for (Keeper keeper :
                arrays.stream()
                        .map(HostArray::keeper)
                        .filter(Objects::nonNull)
                        .distinct()
                        .toList()) {
            Runnable inner = locked;
            locked =
                    () -> {
                        synchronized (keeper) {
                            inner.run();
                        }
                    };
        }
        locked.run();
    }

    private void write(Path file, String prefix) {
        try {
            ParamsFile.write(file, prefix, this);
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }
}
