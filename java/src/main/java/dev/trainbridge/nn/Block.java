package dev.trainbridge.nn;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.internal.training.PythonBlock;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.initializer.Initializer;
import dev.trainbridge.util.PairList;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.util.Map;
import java.util.function.Predicate;

/**
 * A layer or a network.
 *
 * <p>{@link #forward} runs on every batch, and sees all of its rows. Its operations are recorded,
 * and then shared out among the trainer's devices.
 */
public interface Block {
    /** Wraps the model that a Python function returns, when called with no arguments. */
    static Block fromPython(String factory) {
        return fromPython(factory, Map.of());
    }

    /**
     * Wraps the PyTorch module or Gluon block that a Python function returns, with its weights.
     *
     * <p>Arrays whose names are those of its forward's arguments are passed by name, and others in
     * order. If it returns a dict, the outputs have its keys as names.
     *
     * @param factory "module:function", for a module that is installed, in the working folder or on
     *     PYTHONPATH
     * @param arguments keyword arguments, of numbers, strings, booleans, lists and maps
     */
    static Block fromPython(String factory, Map<String, ?> arguments) {
        return new PythonBlock(factory, arguments);
    }

    default NDList forward(ParameterStore parameterStore, NDList inputs, boolean training) {
        return forward(parameterStore, inputs, training, null);
    }

    NDList forward(
            ParameterStore parameterStore,
            NDList inputs,
            boolean training,
            PairList<String, Object> params);

    /** Computes the outputs in training, for a block that may need the labels. */
    default NDList forward(
            ParameterStore parameterStore,
            NDList data,
            NDList labels,
            PairList<String, Object> params) {
        return forward(parameterStore, data, true, params);
    }

    /** Gives shapes and first values to the parameters that have none, the children's included. */
    void initialize(NDManager manager, DataType dataType, Shape... inputShapes);

    boolean isInitialized();

    Shape[] getOutputShapes(Shape[] inputShapes);

    Shape[] getInputShapes();

    BlockList getChildren();

    ParameterList getDirectParameters();

    /**
     * Returns its own parameters and its children's, under names such as {@code 01Linear_weight}.
     */
    ParameterList getParameters();

    void setInitializer(Initializer initializer, Parameter.Type type);

    void setInitializer(Initializer initializer, String paramName);

    void setInitializer(Initializer initializer, Predicate<Parameter> predicate);

    /** Forgets the weights, so that the next initialization draws new ones. */
    void clear();

    /** Writes its part of a .params file, and its children's. */
    void saveParameters(DataOutputStream os) throws IOException;

    void loadParameters(NDManager manager, DataInputStream is)
            throws IOException, MalformedModelException;

    default void freezeParameters(boolean freeze) {
        freezeParameters(freeze, parameter -> true);
    }

    default void freezeParameters(boolean freeze, Predicate<Parameter> pred) {
        getParameters().values().stream()
                .filter(pred)
                .forEach(parameter -> parameter.freeze(freeze));
    }
}
