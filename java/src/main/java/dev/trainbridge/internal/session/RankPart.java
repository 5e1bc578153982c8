package dev.trainbridge.internal.session;

import dev.trainbridge.ndarray.NDManager;

/**
 * A rank's part of a batch that a data set has shared out.
 *
 * @param rows 0 if it has been given a row only so that its loop can go on
 * @param manager the batch's
 */
public record RankPart(long rows, long wholeRows, NDManager manager) {
    private static final ThreadLocal<RankPart> IN_USE = new ThreadLocal<>();

    /** Is told whose arrays this thread has asked for. It is null for any other batch. */
    public static void noteUse(RankPart part) {
        IN_USE.set(part);
    }

    /** Returns the one that this thread's loop is at, or null. */
    static RankPart inUse() {
        RankPart part = IN_USE.get();
        return part != null && part.manager.isOpen() ? part : null;
    }
}
