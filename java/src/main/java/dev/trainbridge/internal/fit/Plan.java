package dev.trainbridge.internal.fit;

/**
 * What a fit does besides counting epochs.
 *
 * @param maxSteps the updates after which it ends, or 0
 * @param validateEvery the updates between results, or 0 for results after each epoch
 * @param monitor the result that chooses the best checkpoint, or null for the loss
 * @param isStrict whether a folder's run must be the same run
 */
public record Plan(
        int maxSteps,
        int validateEvery,
        int batchesPerStep,
        String monitor,
        boolean maximize,
        boolean isStrict) {
    public static final Plan BY_EPOCHS = new Plan(0, 0, 1, null, false, true);

    /** Returns what chooses the best checkpoint, as that is stored. */
    String criterion() {
        return monitor == null ? "" : (maximize ? "most " : "least ") + monitor;
    }
}
