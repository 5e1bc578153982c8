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
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Path;
import java.util.Map;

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

    Map<String, String> getProperties();

    /**
     * Writes the weights and the properties to NAME-EPOCH.params in a folder, for DJL or for {@link
     * #load}. The epoch is the property "Epoch", else one more than the folder's highest. In a job,
     * only rank 0 writes.
     *
     * @param newModelName the name, or null for the model's own
     */
    void save(Path modelPath, String newModelName) throws IOException;

    default void load(Path modelPath) throws IOException, MalformedModelException {
        load(modelPath, null);
    }

    default void load(Path modelPath, String prefix) throws IOException, MalformedModelException {
        load(modelPath, prefix, null);
    }

    /**
     * Reads weights into the block that has been set. If that fails, the model is as it was.
     *
     * @param modelPath a .params file, or a folder of them
     * @param prefix the name in the folder, or null for the model's own
     * @param options null, or a map whose "epoch" picks a file other than the highest. For a file
     *     with stacked recurrent layers that does not say who saved it, "savedBy" is "PyTorch" or
     *     "MXNet" for that engine of DJL's, or "trainbridge"
     */
    void load(Path modelPath, String prefix, Map<String, ?> options)
            throws IOException, MalformedModelException;

    /** Reads a .params file from a stream, and closes it. */
    void load(InputStream is) throws IOException, MalformedModelException;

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
