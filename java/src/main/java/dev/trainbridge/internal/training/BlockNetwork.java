package dev.trainbridge.internal.training;

import dev.trainbridge.Model;
import dev.trainbridge.internal.Structure;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.session.Network;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.util.Pair;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;

/** Whatever block a model has. */
record BlockNetwork(Model model) implements Network {
    private static final Set<Parameter.Type> STATISTICS =
            Set.of(Parameter.Type.RUNNING_MEAN, Parameter.Type.RUNNING_VAR);

    @Override
    public boolean isInitialized() {
        return model.getBlock().isInitialized();
    }

    @Override
    public List<Weight> weights() {
        List<Weight> weights = new ArrayList<>();
        Set<Parameter> seen = new HashSet<>(); // A block that is used twice lists its own twice.
        for (Pair<String, Parameter> pair : model.getBlock().getParameters()) {
            Parameter parameter = pair.getValue();
            if (seen.add(parameter)) {
                weights.add(
                        new Weight(
                                pair.getKey(),
                                HostArray.of(parameter.getArray()),
                                STATISTICS.contains(parameter.getType())));
            }
        }
        return weights;
    }

    @Override
    public long version() {
        return Structure.version();
    }

    @Override
    public Shape[] inputShapes() {
        return model.getBlock().getInputShapes();
    }
}
