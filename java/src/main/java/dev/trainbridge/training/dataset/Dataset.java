package dev.trainbridge.training.dataset;

import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.translate.TranslateException;
import dev.trainbridge.util.Progress;
import java.io.IOException;
import java.util.concurrent.ExecutorService;

/** A source of batches. */
public interface Dataset {
    /** Returns one pass over the data. Each batch has a sub-manager of this manager. */
    Iterable<Batch> getData(NDManager manager) throws IOException, TranslateException;

    default Iterable<Batch> getData(NDManager manager, ExecutorService executorService)
            throws IOException, TranslateException {
        return getData(manager);
    }

    default void prepare() throws IOException, TranslateException {
        prepare(null);
    }

    /**
     * Loads whatever the batches need. It is called before each pass, and the progress may be null.
     */
    void prepare(Progress progress) throws IOException, TranslateException;

    /** The usual parts of a published data set. */
    enum Usage {
        TRAIN,
        TEST,
        VALIDATION
    }
}
