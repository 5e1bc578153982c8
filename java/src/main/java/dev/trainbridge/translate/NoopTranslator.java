package dev.trainbridge.translate;

import dev.trainbridge.ndarray.NDList;

/** Passes arrays through as they are. Immutable. */
public class NoopTranslator implements Translator<NDList, NDList> {
    private final Batchifier batchifier;

    /** Takes each input for a whole batch. */
    public NoopTranslator() {
        this(null);
    }

    public NoopTranslator(Batchifier batchifier) {
        this.batchifier = batchifier;
    }

    @Override
    public NDList processInput(TranslatorContext ctx, NDList input) {
        return input;
    }

    @Override
    public NDList processOutput(TranslatorContext ctx, NDList list) {
        return list;
    }

    @Override
    public Batchifier getBatchifier() {
        return batchifier;
    }
}
