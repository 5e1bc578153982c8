package dev.trainbridge;

import dev.trainbridge.engine.Engine;
import dev.trainbridge.inference.Predictor;
import dev.trainbridge.internal.training.EngineModel;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.nn.Block;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.TrainingConfig;
import dev.trainbridge.translate.Translator;

/** A block, its weights, and the engine that runs it. Use a model from one thread at a time. */
public interface Model extends AutoCloseable {
    /** Makes an empty model on the default engine. */
    static Model newInstance(String name) {
        return new EngineModel(name, Engine.getInstance(), null);
    }

    /** Makes an empty model on "PyTorch" or "MXNet". */
    static Model newInstance(String name, String engineName) {
        return newInstance(name, null, engineName);
    }

    /** Makes an empty model that runs on this device wherever no others are named. */
    static Model newInstance(String name, Device device) {
        return newInstance(name, device, null);
    }

    /** Makes an empty model. A null device or engine means the default. */
    static Model newInstance(String name, Device device, String engineName) {
        return new EngineModel(
                name,
                engineName == null ? Engine.getInstance() : Engine.getEngine(engineName),
                device);
    }

    String getName();

    Block getBlock();

    void setBlock(Block block);

    /** Returns the manager that owns the weights, and closes with the model. */
    NDManager getNDManager();

    DataType getDataType();

    /** Sets the type of the weights, before they are initialized. The default is FLOAT32. */
    void setDataType(DataType dataType);

    /** Returns a note that was kept with the model, or null. */
    String getProperty(String key);

    void setProperty(String key, String value);

    /** Makes a trainer. An earlier trainer of the same block hands its weights over and ends. */
    Trainer newTrainer(TrainingConfig trainingConfig);

    /** Makes a predictor on the model's device, else the engine's first. */
    default <I, O> Predictor<I, O> newPredictor(Translator<I, O> translator) {
        return newPredictor(translator, EngineModel.defaultDevices(this)[0]);
    }

    default <I, O> Predictor<I, O> newPredictor(Translator<I, O> translator, Device device) {
        return new Predictor<>(this, translator, device, false);
    }

    /** Frees the weights, and the devices of any trainer that is still open. */
    @Override
    void close();
}
