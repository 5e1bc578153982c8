package dev.trainbridge.internal.session;

import dev.trainbridge.internal.remote.Total;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * Brings the totals that the devices keep of each batch's scores to whoever keeps them for good.
 * Those of training come back with the step, so that the devices are read once.
 */
public final class Scores {
    private final Keeper keeper;
    private final Total[] credited;
    private boolean unread;

    /** Takes one total for each score. */
    public interface Keeper {
        void addTraining(List<Total> totals);

        void addValidation(List<Total> totals);
    }

    public Scores(int count, Keeper keeper) {
        this.keeper = keeper;
        credited = new Total[count];
        endStep();
    }

    /** Returns those of a caller that computes its scores like any other array. */
    public static Scores none() {
        return new Scores(0, null);
    }

    int count() {
        return credited.length;
    }

    void batchTrained() {
        unread = true;
    }

    boolean hasUnread() {
        return unread;
    }

    /** Takes the totals of the pending step so far, and passes on what is new in them. */
    void creditTraining(List<Total> totals) {
        if (unread && !totals.isEmpty()) {
            List<Total> fresh = new ArrayList<>();
            for (int i = 0; i < totals.size(); i++) {
                fresh.add(totals.get(i).plus(credited[i], -1));
                credited[i] = totals.get(i);
            }
            keeper.addTraining(fresh);
        }
        unread = false;
    }

    /** Returns false if there were none. */
    boolean creditValidation(List<Total> totals) {
        if (!totals.isEmpty()) {
            keeper.addValidation(totals);
        }
        return !totals.isEmpty();
    }

    /** The devices' totals begin again from nothing. */
    void endStep() {
        unread = false;
        Arrays.fill(credited, Total.NONE);
    }
}
