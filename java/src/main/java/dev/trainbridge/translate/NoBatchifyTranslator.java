package dev.trainbridge.translate;

/** A translator whose arrays have their axis of rows already. */
public interface NoBatchifyTranslator<I, O> extends Translator<I, O> {
    @Override
    default Batchifier getBatchifier() {
        return null;
    }
}
