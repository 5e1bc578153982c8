package dev.trainbridge.djl;

import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.session.Session;
import java.util.List;

/** What a trainer needs in order to shard its weights over the ranks. */
final class Sharding {
    static final String PROPERTY = "trainbridge.shardWeights";

    private static final String START_RANKS =
            " Start a rank for each device, with: torchrun --nproc-per-node=N --no-python java ...";

    private Sharding() {}

    /** Returns the pretrained block that has all of a network's parameters, or throws. */
    static PretrainedModel blockOf(Block network, List<Parameter> others) {
        List<PretrainedModel> found = PretrainedModel.allIn(network).distinct().toList();
        List<Parameter> own = found.size() == 1 ? found.get(0).getParameters().values() : null;
        Settings.check(
                own != null
                        && own.containsAll(network.getParameters().values())
                        && own.containsAll(others),
                PROPERTY
                        + " shards one block from Trainbridge.fromPretrained, which must have all"
                        + " of the network's parameters. Load it for a task that has your head, or"
                        + " remove the property. Other PyTorch models can be sharded from Python,"
                        + " with shard_weights=True.");
        return found.get(0);
    }

    static void requireSupported(Block network, Setup setup, boolean hasDjlsOptimizer) {
        blockOf(network, List.of());
        Settings.check(
                hasDjlsOptimizer,
                "An optimizer of your own needs whole gradients. With "
                        + PROPERTY
                        + ", use one of DJL's.");
        Settings.check(
                !Boolean.TRUE.equals(setup.options().get("graphs")),
                "CUDA graphs cannot hold a pass over sharded weights. Remove trainbridge.graphs.");
    }

    /** Closes the session and throws, unless it is one of several ranks with a device each. */
    static void requireRanks(Session session) {
        boolean isAlone = session.ranks().size() == 1;
        if (isAlone || session.settings().devices().size() > 1) {
            Faults.run(session::close);
            throw new IllegalArgumentException(
                    PROPERTY
                            + " spreads the weights over the ranks of a job, and this process "
                            + (isAlone ? "is alone." : "has several devices.")
                            + START_RANKS);
        }
    }
}
