package dev.trainbridge.internal.ops;

import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import java.util.Collection;
import java.util.Comparator;
import java.util.List;
import java.util.function.Function;
import java.util.regex.Pattern;
import java.util.stream.IntStream;

/**
 * Where a stack of recurrent layers has its values. DJL lists each layer's weights and then its
 * biases. Its MXNet engine joins that list end to end, and reads all the layers' weights before any
 * bias, so that the parameters' names mean nothing there.
 */
public enum RecurrentOrder {
    /** Each parameter does what its name says. */
    PYTORCH("PyTorch"),
    MXNET("MXNet");

    private static final String SECOND_LAYER = "l_1_i2h_BIAS";
    private static final String OWN_NAME = "[lr]_\\d+_(i2h|h2h)_(WEIGHT|BIAS)";

    private final String engine;

    RecurrentOrder(String engine) {
        this.engine = engine;
    }

    /** Returns the order of DJL's engine of this name. */
    public static RecurrentOrder of(String engine) {
        return MXNET.engine.equals(engine) ? MXNET : PYTORCH;
    }

    /** Returns the names of the parameters of each block on which the two orders differ. */
    public static List<List<String>> stacksAmong(Collection<String> names) {
        return names.stream()
                .filter(name -> name.endsWith(SECOND_LAYER))
                .map(name -> name.substring(0, name.length() - SECOND_LAYER.length()))
                .map(block -> Pattern.compile(Pattern.quote(block) + OWN_NAME))
                .map(own -> names.stream().filter(own.asMatchPredicate()).toList())
                .toList();
    }

    public String engine() {
        return engine;
    }

    /** Takes one block's parameters in this order, and returns them in another. */
    public NDList to(RecurrentOrder other, NDList given) {
        List<Integer> listed = IntStream.range(0, given.size()).boxed().toList();
        List<Integer> biasesLast =
                listed.stream()
                        .sorted(Comparator.comparing(i -> given.get(i).getShape().dimension() == 1))
                        .toList();
        if (other == this || biasesLast.equals(listed)) {
            return given;
        }
        return other == PYTORCH
                ? refilled(given, listed, biasesLast)
                : refilled(given, biasesLast, listed);
    }

    /** Brings the stacks among a model's parameters into another order. */
    public void rearrange(
            RecurrentOrder other, Collection<String> names, Function<String, NDArray> arrays) {
        if (other != this) {
            stacksAmong(names).stream()
                    .map(stack -> stack.stream().map(arrays).toList())
                    .distinct() // A block may be in a model twice.
                    .forEach(stack -> rearrange(other, new NDList(stack)));
        }
    }

    /** Does so for one stack, in place. */
    public void rearrange(RecurrentOrder other, NDList stack) {
        NDList values = Dispatch.atOnce(() -> to(other, stack));
        for (int i = 0; values != stack && i < stack.size(); i++) {
            Assignment.overwrite(stack.get(i), values.get(i));
        }
    }

    /** Joins the arrays in one sequence, and cuts that into the same shapes in another. */
    private static NDList refilled(NDList given, List<Integer> joined, List<Integer> cut) {
        NDArray all =
                Shapes.concat(
                        new NDList(joined.stream().map(i -> given.get(i).flatten()).toList()), 0);
        NDList found = new NDList(given);
        long start = 0;
        for (int i : cut) {
            long stop = start + given.get(i).size();
            found.set(i, Shapes.narrow(all, 0, start, stop).reshape(given.get(i).getShape()));
            start = stop;
        }
        return found;
    }
}
