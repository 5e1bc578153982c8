package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Gradient;
import dev.trainbridge.internal.array.Retirement;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.RemoteTrainer;
import java.util.List;
import java.util.Map;
import java.util.function.Function;

/**
 * A network's weights on the devices of a Python trainer, and which side has their newest values.
 * The caller holds the session's lock.
 */
final class Replicas {
    private final Session session;
    private final Network network;
    private final Function<Weights, Map<String, ?>> settings;
    private Weights weights; // Null until they have started.
    private Devices executor;
    private long followed;
    private boolean hostIsStale;
    private volatile RemoteTrainer remote;
    private volatile long revision;

    Replicas(Session session, Network network, Function<Weights, Map<String, ?>> settings) {
        this.session = session;
        this.network = network;
        this.settings = settings;
    }

    boolean haveStarted() {
        return weights != null;
    }

    /** Tells whether the network is known to have the weights that the devices have. */
    boolean areUpToDate() {
        return weights != null && followed == network.version();
    }

    Weights weights() {
        return weights;
    }

    Devices executor() {
        return executor;
    }

    RemoteTrainer remote() {
        return remote;
    }

    /** Takes the weights over from any other trainer, and makes the Python one. */
    void start(boolean keepsGradients) {
        Weights taken = new Weights(network);
        taken.takeOverFor(session);
        if (!keepsGradients) { // They are left from when it was part of another model's loss.
            taken.gradients().forEach(Gradient::clear);
        }
        taken.send(
                arrays ->
                        remote =
                                RemoteTrainer.open(
                                        session.ranks().world(), settings.apply(taken), arrays));
        executor = new Devices(session, remote, taken, session.settings().captures());
        adopt(taken);
    }

    /** Takes on the layers that the network has gained, and lets go of those that it has lost. */
    void follow() {
        long version = network.version();
        if (version == followed || !network.isInitialized()) {
            return;
        }
        Weights newer = new Weights(network);
        if (!newer.arrays().equals(weights.arrays())) {
            refresh();
            session.bringGradients();
            Retirement.retireAll(executor.parked());
            List<Integer> earlier = newer.arrays().stream().map(weights::indexOf).toList();
            newer.takeOverFor(session);
            newer.send(arrays -> remote.reopen(settings.apply(newer), earlier, arrays));
            weights.setKeeper(null);
            adopt(newer);
            executor.startOver(newer);
        }
        followed = version;
    }

    /** Sends the weights if the user has edited any. */
    void sendEdits() {
        if (weights.changedOnHost()) {
            weights.send(remote::assign);
        }
    }

    /** Notes that the devices' values have changed, or are about to. */
    void noteChange() {
        revision++;
        hostIsStale = true;
    }

    long revision() {
        return revision;
    }

    boolean hostIsStale() {
        return hostIsStale;
    }

    /** Brings the host's values up to date. */
    void refresh() {
        if (hostIsStale) {
            weights.receive(remote.weights());
            hostIsStale = false;
        }
    }

    /** Ends the Python trainer, and leaves its weights on the host. */
    void close() {
        if (hostIsStale && !remote.hasPending()) {
            refresh(); // Apart from the close, whose reply an interrupt would lose for good.
        }
        List<Payload> last = remote.close(hostIsStale);
        if (hostIsStale) {
            weights.receive(last);
            hostIsStale = false;
        }
    }

    private void adopt(Weights taken) {
        weights = taken;
        hostIsStale = session.ranks().size() > 1; // They now have rank 0's.
        weights.setKeeper(session);
    }
}
