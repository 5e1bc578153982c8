package dev.trainbridge.translate;

import dev.trainbridge.ndarray.NDList;

/** Turns an input into arrays, and the model's arrays into an output. */
public interface Translator<I, O> {
    NDList processInput(TranslatorContext ctx, I input) throws Exception;

    O processOutput(TranslatorContext ctx, NDList list) throws Exception;

    /** Returns what joins inputs into a batch, or null if each input is a batch already. */
    default Batchifier getBatchifier() {
        return Batchifier.STACK;
    }

    /** Called before a predictor's first prediction. */
    default void prepare(TranslatorContext ctx) throws Exception {}
}
