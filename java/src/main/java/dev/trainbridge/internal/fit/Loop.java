package dev.trainbridge.internal.fit;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.session.Session;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;

/** The loop over steps, for both faces. */
public final class Loop<B, X extends Exception> {
    /** Takes each change of the standing, and may save after it. */
    interface Keeper<B> {

        /** Returns the batches, and may move the standing back to the epoch's start. */
        default Iterator<B> beginEpoch(Iterator<B> batches) {
            return batches;
        }

        /** The batches that a resumed epoch has passed over are not those that it had. */
        default void foundOtherBatches() {}

        default void step(Runnable change) {
            change.run();
        }

        default void results(Runnable change) {
            change.run();
        }

        default void turn(Runnable change) {
            change.run();
        }
    }

    private final Trainee<B, X> trainee;
    private final Plan plan;
    private final Standing standing;
    private final Keeper<B> keeper;

    Loop(Trainee<B, X> trainee, Standing standing, Keeper<B> keeper) {
        this.trainee = trainee;
        this.standing = standing;
        this.keeper = keeper;
        plan = trainee.plan();
    }

    /** Trains for so many epochs, and saves nothing. */
    public static <B, X extends Exception> void fit(Trainee<B, X> trainee, int epochs)
            throws IOException, X {
        new Loop<>(trainee, new Standing(), new Keeper<B>() {}).go(epochs);
    }

    public static void requireBatches(boolean anyCame) {
        if (!anyCame) {
            throw new DataException(
                    "The data set gave no batch. Give it rows, and if it drops the last batch, at"
                            + " least a full one.");
        }
    }

    boolean isOver(int epochs) {
        return standing.epoch >= epochs || hasMadeItsSteps() && !standing.hasNewSteps();
    }

    void go(int epochs) throws IOException, X {
        try {
            while (!isOver(epochs)) {
                trainEpoch(standing.epoch + 1 == epochs);
            }
        } catch (RuntimeException e) {
            trainee.fail(e);
            throw e;
        }
    }

    private void trainEpoch(boolean isLast) throws IOException, X {
        Randomness.seed(standing.epochSeed);
        trainee.seed(standing.epochSeed);
        Iterator<B> batches = keeper.beginEpoch(trainee.batches());
        passOverWhatIsDone(batches);
        do {
            if (endsAStretch()) {
                sumUp(() -> {});
            }
            if (hasMadeItsSteps()) {
                return;
            }
        } while (step(batches));
        requireBatches(standing.batch > 0);
        if (standing.hasNewSteps() && (isLast || plan.validateEvery() == 0)) {
            sumUp(standing::endEpoch);
        } else {
            keeper.turn(standing::endEpoch);
        }
    }

    private boolean hasMadeItsSteps() {
        return plan.maxSteps() > 0 && standing.steps >= plan.maxSteps();
    }

    private boolean endsAStretch() {
        int every = plan.validateEvery();
        boolean isDue = every > 0 && standing.steps / every > standing.stepsAtResults / every;
        return standing.hasNewSteps() && (isDue || hasMadeItsSteps());
    }

    /** Returns false once no rank has a batch left. */
    private boolean step(Iterator<B> source) {
        long attempts = standing.attempts;
        List<B> batches = new ArrayList<>();
        try {
            // Fetched first, since a save on a signal waits for a step, and data can take long.
            while (batches.size() < plan.batchesPerStep() && source.hasNext()) {
                batches.add(source.next());
            }
            keeper.step(() -> stepOn(batches));
        } finally {
            batches.forEach(trainee::close);
        }
        return standing.attempts > attempts;
    }

    private void stepOn(List<B> batches) {
        int before = trainee.session().steps();
        Randomness.Aside aside = Randomness.aside(standing.epochSeed + 2 * standing.batch + 1);
        try (aside) {
            if (!trainee.step(batches)) {
                return;
            }
        }
        batches.forEach(batch -> standing.rows = trainee.rowsAfter(batch, standing.rows));
        standing.batch += plan.batchesPerStep();
        standing.attempts++;
        standing.steps += trainee.session().steps() > before ? 1 : 0;
    }

    private void sumUp(Runnable advance) throws IOException, X {
        trainee.session().requireLearning();
        Randomness.Aside aside = Randomness.aside(standing.epochSeed + 2 * standing.batch + 2);
        try (aside) {
            trainee.validate();
        }
        keeper.results(
                () -> {
                    standing.attemptsAtResults = standing.attempts;
                    standing.stepsAtResults = standing.steps;
                    advance.run();
                    trainee.endEpoch();
                });
    }

    private void passOverWhatIsDone(Iterator<B> batches) {
        long seen = 0;
        long rows = 0;
        for (; seen < standing.batch && batches.hasNext(); seen++) {
            B batch = batches.next();
            rows = trainee.rowsAfter(batch, rows);
            trainee.close(batch);
        }
        Session session = trainee.session();
        boolean seesAll = session.ranks().size() == 1 || session.settings().ranksShareBatches();
        // Else the standing is the first rank's, and another may have had more batches than that.
        boolean hasEnough = seen > standing.batch - plan.batchesPerStep() || !seesAll;
        if ((seesAll || session.ranks().rank() == 0) && !(hasEnough && rows == standing.rows)) {
            keeper.foundOtherBatches();
        }
    }
}
