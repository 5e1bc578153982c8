package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Gradient;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Keeper;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * Where a step's gradients are. They stay on the devices, unless someone looks at them or another
 * trainer's devices have computed them. They go back as the gradients of {@code sum(w * g)}, so the
 * step that checks and applies them is the usual one. The caller holds the session's lock.
 */
final class PendingGradients {
    private final Session session;
    private final Map<Session, Long> partners = new HashMap<>(); // With their updates at the time.
    private Goal.Kind first; // Of what is on the devices, or null for nothing.
    private Goal.Kind takenKind;
    private double takenWeight;
    private double takenLoss;
    private double stepWeight = Double.NaN; // Of all the ranks, in a loop by hand, if it is known.
    // This rank's in a pass of such a loop, until the devices have its gradients. Else null.
    private Double passWeight;

    PendingGradients(Session session) {
        this.session = session;
    }

    boolean areOnDevices() {
        return first != null;
    }

    boolean haveBegun() {
        return first != null || takenKind != null;
    }

    void noteBackward(Goal.Kind kind) {
        first = first == null ? kind : first;
        passWeight = null;
    }

    /** Returns a batch's goal as it can join the pending step, whose first batch sets the terms. */
    Goal joining(Goal goal) {
        Goal.Kind terms = first != null ? first : takenKind;
        if (goal.target() == null || terms == null || terms == goal.kind()) {
            return goal;
        }
        NDArray loss = goal.target();
        if (goal.weight() != null) {
            loss =
                    goal.weight() instanceof Number number
                            ? loss.div(number)
                            : loss.div((NDArray) goal.weight());
        }
        return new Goal(Goal.Kind.ADD, loss, null, goal.scores());
    }

    /**
     * Returns by how much a rank's pass of so many rows counts in a loop by hand, or null if its
     * part of the batch is not known. The ranks divide by their weights in the step's first pass.
     */
    Double weighPart(long rows, Weights weights) {
        RankPart part = RankPart.inUse();
        RankCheck.refuseIf(
                part != null && part.rows() == 0 && rows > 1,
                "a rank has no rows of this batch, and its loop has made some (drop the last batch,"
                        + " or use EasyTrain)");
        boolean isKnown = part != null && (rows == part.rows() || rows == 1);
        dropStrays(weights);
        weights.gradients().forEach(Gradient::clearIfUsed);
        if (takenKind != null) { // They go back with a weight of 1 on each rank.
            stepWeight = takenKind == Goal.Kind.ADD ? session.ranks().size() : Double.NaN;
        }
        sendBack(weights); // Each pass that another trainer has computed has a weight of its own.
        if (!haveBegun()) {
            stepWeight = isKnown ? part.wholeRows() : Double.NaN;
            passWeight = isKnown ? part.rows() : (double) rows;
        } else if (isKnown && part.rows() == 0) {
            passWeight = 0d;
        } else if (isKnown && !Double.isNaN(stepWeight)) {
            passWeight = stepWeight * part.rows() / part.wholeRows();
        }
        return isKnown ? passWeight : null;
    }

    /** Tells whether another trainer has left some that are of this rank's rows alone. */
    boolean areOfOwnRows() {
        return passWeight != null;
    }

    /**
     * Drops what a backward pass left here on its way to another trainer's weights, if those have
     * been updated and these have not, as between a generator and its discriminator.
     */
    void dropStrays(Weights weights) {
        for (Map.Entry<Session, Long> partner : partners.entrySet()) {
            if (partner.getKey().updates() != partner.getValue()) {
                session.bringGradients();
                end(weights);
                return;
            }
        }
    }

    /** Prepares for a backward pass. */
    void expect(Set<Keeper> reached, Weights weights) {
        dropStrays(weights);
        weights.gradients().forEach(Gradient::clearIfUsed);
        if (takenKind != null) {
            sendBack(weights);
        }
        for (Keeper keeper : reached) {
            if (keeper != session && keeper instanceof Session other) {
                partners.put(other, other.updates());
            }
        }
    }

    void take(RemoteTrainer remote, Weights weights) {
        RemoteTrainer.Gradients taken = remote.takeGradients();
        takenKind = first;
        takenWeight = taken.weight();
        takenLoss = taken.loss();
        first = null;
        for (int i = 0; i < taken.indices().size(); i++) {
            Gradient gradient = weights.arrays().get(taken.indices().get(i)).gradient();
            if (gradient != null) {
                gradient.add(taken.arrays().get(i));
            }
        }
    }

    /** Hands the devices the gradients that are on the host. */
    void sendBack(Weights weights) {
        List<HostArray> arrays = weights.withGradientsOnHost();
        Goal.Kind kind = takenKind == null || first != null ? Goal.Kind.ADD : takenKind;
        // Zero gradients are a fault only if there was a loss to lower.
        double loss = takenKind == null ? 0 : takenLoss;
        // Another trainer's devices have computed them, from this rank's rows alone.
        Double ofOwnRows = passWeight;
        passWeight = null;
        takenKind = null;
        if (arrays.isEmpty()) {
            return;
        }
        // Every rank has taken the sum of all, and hands back its share.
        double weight =
                (kind == Goal.Kind.MEAN ? takenWeight : 1)
                        / (kind == Goal.Kind.ADD ? 1 : session.ranks().size());
        Map<Session, Long> earlier = Map.copyOf(partners);
        partners.clear();
        try (Recording recording = Recording.open(Recording.Purpose.TRAINING, session.executor())) {
            NDArray sum =
                    arrays.stream()
                            .map(
                                    array ->
                                            array.mul(array.gradient().pending())
                                                    .sum()
                                                    .toType(DataType.FLOAT64, false))
                            .reduce(NDArray::add)
                            .orElseThrow();
            recording.pursue(
                    new Goal(
                            kind,
                            sum.mul(weight).add(loss),
                            kind == Goal.Kind.MEAN ? Double.valueOf(weight) : ofOwnRows,
                            List.of()));
        } finally {
            partners.putAll(earlier);
            arrays.forEach(array -> array.gradient().clear());
        }
    }

    /** Forgets the step, which has been made or dropped. */
    void end(Weights weights) {
        first = null;
        takenKind = null;
        stepWeight = Double.NaN;
        passWeight = null;
        partners.clear();
        weights.gradients().forEach(Gradient::clear);
    }
}
