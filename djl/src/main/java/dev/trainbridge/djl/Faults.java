package dev.trainbridge.djl;

import ai.djl.engine.EngineException;
import ai.djl.translate.TranslateException;
import dev.trainbridge.engine.GradientException;
import java.io.IOException;
import java.util.function.Supplier;

/** Gives our failures the types that a DJL program catches. Ours are their causes. */
final class Faults {
    private Faults() {}

    /** A whole fit. */
    interface Fitting {
        void run() throws IOException, TranslateException;
    }

    static <T> T asDjls(Supplier<T> call) {
        try {
            return call.get();
        } catch (GradientException | dev.trainbridge.engine.EngineException e) {
            throw translated(e);
        }
    }

    static void fit(Fitting fitting) throws IOException, TranslateException {
        try {
            fitting.run();
        } catch (GradientException | dev.trainbridge.engine.EngineException e) {
            throw translated(e);
        }
    }

    static void run(Runnable call) {
        asDjls(
                () -> {
                    call.run();
                    return null;
                });
    }

    private static RuntimeException translated(RuntimeException e) {
        return e instanceof GradientException
                ? new IllegalStateException(e.getMessage(), e)
                : new EngineException(e.getMessage(), e);
    }
}
