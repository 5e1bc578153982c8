package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.internal.remote.RemoteTrainer.Moments;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** A trainer's stacked recurrent layers, which a checkpoint may have in another order. */
final class RecurrentStacks {
    private RecurrentStacks() {}

    /** Moves their values, and the optimizer's state with them. */
    static void rearrange(
            Network network, Storage storage, RecurrentOrder from, RecurrentOrder to) {
        if (from == to) {
            return;
        }
        Map<String, HostArray> weights = new LinkedHashMap<>();
        network.weights().forEach(weight -> weights.put(weight.name(), weight.array()));
        for (List<String> names : RecurrentOrder.stacksAmong(weights.keySet())) {
            List<HostArray> stack = names.stream().map(weights::get).toList();
            try (NDManager scratch = stack.get(0).getManager().newSubManager()) {
                storage.addMoments(moved(storage.moments(), stack, from, to, scratch));
            }
        }
        from.rearrange(to, weights.keySet(), weights::get);
    }

    /** A weight that has never been updated counts as having zeros. */
    private static Map<HostArray, Moments> moved(
            Map<HostArray, Moments> held,
            List<HostArray> stack,
            RecurrentOrder from,
            RecurrentOrder to,
            NDManager scratch) {
        Map<HostArray, Moments> moved = new IdentityHashMap<>();
        Moments any = stack.stream().map(held::get).filter(Objects::nonNull).findAny().orElse(null);
        for (int moment = 0; any != null && moment < any.arrays().size(); moment++) {
            NDList values = new NDList();
            for (HostArray weight : stack) {
                values.add(
                        held.containsKey(weight)
                                ? shaped(held.get(weight).arrays().get(moment), weight, scratch)
                                : scratch.zeros(weight.getShape(), weight.getDataType()));
            }
            from.rearrange(to, values);
            for (int i = 0; i < stack.size(); i++) {
                moved.putIfAbsent(stack.get(i), new Moments(any.updates(), new ArrayList<>()));
                moved.get(stack.get(i)).arrays().add(HostArray.of(values.get(i)).payload());
            }
        }
        return moved;
    }

    private static NDArray shaped(Payload moment, HostArray weight, NDManager owner) {
        return HostArray.adopt(
                owner, new Payload(moment.buffer(), weight.getShape(), moment.type()));
    }
}
