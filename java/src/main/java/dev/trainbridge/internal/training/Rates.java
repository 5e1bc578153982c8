package dev.trainbridge.internal.training;

import dev.trainbridge.Model;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.tracker.ParameterTracker;
import dev.trainbridge.training.tracker.Tracker;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;

/** The learning rates that a tracker gives a session's next update. */
final class Rates implements Session.Schedule {
    private final ParameterTracker tracker;
    private final Session session;
    private final Model model;
    private final boolean differByParameter;
    private final Map<NDArray, String> ids = new IdentityHashMap<>();
    private List<HostArray> listed;

    Rates(ParameterTracker tracker, Session session, Model model) {
        this.tracker = tracker;
        this.session = session;
        this.model = model;
        differByParameter =
                Stream.of(tracker.getClass().getMethods())
                        .anyMatch(
                                method ->
                                        method.getName().equals("getNewValue")
                                                && method.getParameterCount() == 2
                                                && method.getDeclaringClass() != Tracker.class);
    }

    @Override
    public RemoteTrainer.Terms next(List<HostArray> weights) {
        int update = session.steps() + 1;
        if (tracker instanceof Tracker all && !differByParameter) {
            return new RemoteTrainer.Terms(List.of(all.getNewValue(update)), null, 1);
        }
        if (weights != listed) {
            listed = weights;
            ids.keySet().removeIf(NDArray::isReleased);
            for (Parameter parameter : model.getBlock().getParameters().values()) {
                if (parameter.isInitialized()) {
                    ids.putIfAbsent(parameter.getArray(), parameter.getId());
                }
            }
        }
        Stream<Float> rates =
                weights.stream()
                        .map(weight -> tracker.getNewValue(ids.getOrDefault(weight, ""), update));
        return new RemoteTrainer.Terms(rates.toList(), null, 1);
    }
}
