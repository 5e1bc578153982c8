package dev.trainbridge.internal.training;

import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.nn.Block;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.TrainingConfig;
import java.util.Map;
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
        Bridge.call("load", Map.of("engine", engine.getEngineName()));
        this.name = name;
        this.device = device;
        manager = new Manager(engine, null);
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
    public Trainer newTrainer(TrainingConfig trainingConfig) {
        return new Trainer(this, trainingConfig);
    }

    @Override
    public void close() {
        manager.close();
    }
}
