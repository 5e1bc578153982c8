package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Reply;
import dev.trainbridge.internal.files.Home;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;

/** A Python trainer of Java's graphs. */
public record RemoteTrainer(long handle) {
    /** How many updates have been made, and how many dropped. */
    public record Counts(int steps, int skipped) {}

    /** The rows are those of all the ranks. The seconds are empty unless they were asked for. */
    public record Stepped(
            Counts counts,
            long rows,
            double gradientNorm,
            List<Total> totals,
            List<Double> seconds) {}

    /**
     * The numbers of one update.
     *
     * @param rates one for all the weights, or one for each
     * @param correction of Adam's bias, or null for the one that follows from each weight's count
     * @param rescale what the gradients are multiplied by first
     */
    public record Terms(List<Float> rates, Double correction, float rescale) {}

    /** What an optimizer keeps for one weight. */
    public record Moments(long updates, List<Payload> arrays) {}

    /** What a checkpoint said of the run. */
    public record Restored(Counts counts, Map<?, ?> position) {}

    /**
     * One run of a graph.
     *
     * @param slot where Python keeps the graph
     * @param graph its text, or null if the slot holds it already
     * @param forgotten earlier runs whose results can go
     * @param trainable which weights take gradients, or null if that has not changed
     * @param goal what becomes of the graph's target and scores, or null
     */
    public record Run(
            long number,
            int slot,
            String graph,
            List<Long> forgotten,
            List<Boolean> trainable,
            String goal) {}

    /** The totals are those of a validation, over all the ranks. */
    public record Ran(List<Total> totals, List<Payload> arrays) {}

    /** The pending gradients of these weights, and their step's weight, which is NaN for a sum. */
    public record Gradients(
            List<Integer> indices, List<Payload> arrays, double weight, double loss) {}

    /** The block as recorded for an export, at these sizes of the free axes. */
    public record Sample(
            String graph, List<Number> scalars, List<Payload> arrays, List<Long> sizes) {}

    /** Where a checkpoint goes. */
    public record Destination(String operation, Map<String, ?> arguments) {
        public static Destination file(Path file) {
            return new Destination("save", Map.of("path", Home.absolute(file)));
        }
    }

    /** Makes a trainer of these weights. */
    public static RemoteTrainer open(
            RemoteWorld world, Map<String, ?> settings, List<Payload> weights) {
        return new RemoteTrainer(
                Bridge.open("open", Map.of("handle", world.handle(), "settings", settings), weights)
                        .number("handle"));
    }

    /** Makes a trainer of other weights in its place. Those that had an index keep their state. */
    public void reopen(Map<String, ?> settings, List<Integer> earlier, List<Payload> weights) {
        Bridge.call(
                "reopen",
                Map.of("handle", handle, "settings", settings, "earlier", earlier),
                weights);
    }

    /** The place is where inputs with handles are, or null if there are none. */
    public Ran run(Run run, Place place, Inputs inputs) {
        Map<String, Object> header = new HashMap<>();
        header.put("handle", handle);
        header.put("number", run.number);
        header.put("slot", run.slot);
        header.put("graph", run.graph);
        header.put("forgotten", run.forgotten);
        header.put("trainable", run.trainable);
        header.put("scalars", inputs.scalars());
        header.put("goal", run.goal);
        header.put("place", place == null ? null : place.toString());
        header.put("sources", inputs.sources());
        Reply reply = Bridge.call("run", header, inputs.payloads());
        return new Ran(totalsIn(reply), reply.arrays());
    }

    /** Returns results of a run that the devices have kept. */
    public List<Payload> fetch(long run, int[] positions) {
        return Bridge.call("fetch", Map.of("handle", handle, "number", run, "positions", positions))
                .arrays();
    }

    /** Has results that the devices have kept stay at a place, under these handles. */
    public void leave(long run, int[] positions, Place place, long[] staying) {
        Map<String, Object> header = new HashMap<>(Map.of("handle", handle, "number", run));
        header.putAll(
                Map.of("positions", positions, "place", place.toString(), "staying", staying));
        Bridge.call("leave", header);
    }

    /** Validates no rows of this rank's, and returns the others' totals, or none. */
    public List<Total> validateNothing() {
        return totalsIn(Bridge.call("validate_nothing", Map.of("handle", handle)));
    }

    /** Takes the pending gradients from the devices, summed over all of them and all the ranks. */
    public Gradients takeGradients() {
        Reply reply = Bridge.call("take_gradients", Map.of("handle", handle));
        return new Gradients(
                reply.list("indices").stream().map(index -> ((Long) index).intValue()).toList(),
                reply.arrays(),
                reply.value("weight") instanceof Number weight ? weight.doubleValue() : Double.NaN,
                (Double) reply.value("loss"));
    }

    /** Returns the optimizer's state, by the position of each weight that has any. */
    public Map<Integer, Moments> moments() {
        Reply reply = Bridge.call("moments", Map.of("handle", handle));
        Iterator<Payload> all = reply.arrays().iterator();
        Map<Integer, Moments> found = new HashMap<>();
        for (Object entry : reply.list("entries")) {
            List<Long> numbers = ((List<?>) entry).stream().map(Long.class::cast).toList();
            List<Payload> own = Stream.generate(all::next).limit(numbers.get(2)).toList();
            found.put(numbers.get(0).intValue(), new Moments(numbers.get(1), own));
        }
        return found;
    }

    /** Replaces the optimizer's state for some weights. */
    public void addMoments(Map<Integer, Moments> more) {
        List<List<Number>> entries = new ArrayList<>();
        List<Payload> arrays = new ArrayList<>();
        more.forEach(
                (index, each) -> {
                    entries.add(List.of(index, each.updates(), each.arrays().size()));
                    arrays.addAll(each.arrays());
                });
        Bridge.call("add_moments", Map.of("handle", handle, "entries", entries), arrays);
    }

    /** Returns every rank's arrays, in order. Each has as many as any other, or none. */
    public List<List<Payload>> gather(List<Payload> own) {
        Reply reply = Bridge.call("gather", Map.of("handle", handle), own);
        Iterator<Payload> all = reply.arrays().iterator();
        return reply.list("counts").stream()
                .map(count -> Stream.generate(all::next).limit((Long) count).toList())
                .toList();
    }

    /** Throws if the steps of a fit have had a loss to lower, and never a gradient. */
    public void requireLearning() {
        Bridge.call("require_learning", Map.of("handle", handle));
    }

    /**
     * Checks the gradients, and updates the weights.
     *
     * @param ifAny whether it is no error that no rank has a batch pending
     * @param patient whether more batches are to come, so that one which teaches nothing is no
     *     error
     */
    public Stepped step(Terms terms, boolean timed, boolean ifAny, boolean patient) {
        Map<String, Object> numbers = new HashMap<>();
        numbers.put("rates", terms.rates);
        numbers.put("correction", terms.correction);
        numbers.put("rescale", terms.rescale);
        Reply reply =
                Bridge.call(
                        "step",
                        Map.of(
                                "handle", handle, "terms", numbers, "timed", timed, "if_any", ifAny,
                                "patient", patient));
        List<Double> seconds = new ArrayList<>();
        reply.list("seconds").forEach(part -> seconds.add((Double) part));
        return new Stepped(
                countsIn(reply),
                reply.number("rows"),
                (Double) reply.value("gradient_norm"),
                totalsIn(reply),
                seconds);
    }

    /** Tells whether a backward pass awaits its step. */
    public boolean hasPending() {
        return (Boolean) Bridge.call("has_pending", Map.of("handle", handle)).value("pending");
    }

    /** Returns the evaluators' totals in the pending step, or none. */
    public List<Total> pending() {
        return totalsIn(Bridge.call("pending", Map.of("handle", handle)));
    }

    /** Has a failure thrown on the other ranks too, even from an interrupted thread. */
    public void announce(String message) {
        Bridge.finish(
                handle,
                () -> Bridge.call("announce", Map.of("handle", handle, "message", message)));
    }

    public List<Payload> weights() {
        return Bridge.call("weights", Map.of("handle", handle)).arrays();
    }

    public void assign(List<Payload> weights) {
        Bridge.call("assign", Map.of("handle", handle), weights);
    }

    /** Writes a checkpoint, with a loop's position in it. */
    public void save(Destination place, Map<String, ?> position) {
        Map<String, Object> request = new HashMap<>(place.arguments);
        request.putAll(Map.of("handle", handle, "position", position));
        Bridge.call(place.operation, request);
    }

    /** Throws if loading a run's checkpoint would undo training that it does not hold. */
    public void requireNoRollback(Path file) {
        Bridge.call("require_no_rollback", Map.of("handle", handle, "path", Home.absolute(file)));
    }

    public Restored restore(Path file, boolean weightsOnly) {
        String path = Home.absolute(file);
        Reply reply =
                Bridge.call(
                        "restore",
                        Map.of("handle", handle, "path", path, "weights_only", weightsOnly));
        return new Restored(countsIn(reply), (Map<?, ?>) reply.value("position"));
    }

    /**
     * Writes ONNX, from samples that show how the graph follows the sizes of the free axes.
     *
     * @param free for each input, the axis that is free besides the rows, or 0
     */
    public void export(Path file, List<String> names, List<Sample> samples, int[] free) {
        List<?> described =
                samples.stream()
                        .map(
                                sample ->
                                        Map.of(
                                                "graph",
                                                sample.graph,
                                                "scalars",
                                                sample.scalars,
                                                "arrays",
                                                sample.arrays.size(),
                                                "sizes",
                                                sample.sizes))
                        .toList();
        Bridge.call(
                "export",
                Map.of(
                        "handle",
                        handle,
                        "path",
                        Home.absolute(file),
                        "names",
                        names,
                        "samples",
                        described,
                        "free",
                        free),
                samples.stream().flatMap(sample -> sample.arrays.stream()).toList());
    }

    /** Ends the trainer, and returns its last weights if they are asked for. */
    public List<Payload> close(boolean withWeights) {
        return Bridge.call("close", Map.of("handle", handle, "weights", withWeights)).arrays();
    }

    private static Counts countsIn(Reply reply) {
        return new Counts((int) reply.number("steps"), (int) reply.number("skipped_steps"));
    }

    private static List<Total> totalsIn(Reply reply) {
        List<Total> totals = new ArrayList<>();
        for (Object total : reply.list("totals")) {
            List<?> pair = (List<?>) total;
            double weight = pair.get(1) instanceof Number given ? given.doubleValue() : Double.NaN;
            totals.add(new Total(((Number) pair.get(0)).doubleValue(), weight));
        }
        return totals;
    }
}
