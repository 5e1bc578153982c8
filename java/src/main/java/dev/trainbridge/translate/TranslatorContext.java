package dev.trainbridge.translate;

import dev.trainbridge.Model;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.nn.Block;

/** What a {@link Translator} may use during one prediction. */
public interface TranslatorContext {
    Model getModel();

    Block getBlock();

    /** Returns a manager that closes when the prediction ends. */
    NDManager getNDManager();

    /** Returns a manager that closes with the predictor. */
    NDManager getPredictorManager();

    /** Returns a value that was set earlier in this prediction, or null. */
    Object getAttachment(String key);

    void setAttachment(String key, Object value);
}
