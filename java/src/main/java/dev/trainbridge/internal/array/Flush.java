package dev.trainbridge.internal.array;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.Place;
import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Deque;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.stream.Stream;

/** One run of a recording's nodes: what it needs, where it runs, and where its results go. */
final class Flush {
    private static final int MOST_BYTES_ON_HOST = 256 << 20;

    private final Recording recording;
    private final Goal goal;
    private final Set<Node> computed = Collections.newSetFromMap(new IdentityHashMap<>());
    private final Set<Node> given = new LinkedHashSet<>();
    private final Set<Node> learning = new LinkedHashSet<>();
    private final Set<Node> outputs = new LinkedHashSet<>();
    private final List<Node> moving = new ArrayList<>();
    private final List<Node> scores = new ArrayList<>(); // Sums and weights in turn.
    private final Set<Node> read = new HashSet<>(); // These must come to the host.
    private Node target;
    private Node weight;
    private Node called; // A Python block's call whose outputs are not known yet.
    private BlockCall.Answer answer;
    private Place card; // Null unless the results are to stay on a trainer's card.

    /** The caller holds the recording's lock. The goal may be null. */
    Flush(Recording recording, Goal goal) {
        this.recording = recording;
        this.goal = goal;
    }

    static boolean isStatistic(Node node) {
        return node.variable != null && node.variable.role() == Role.STATISTIC;
    }

    /** Brings nodes to the host, and computes no more than they need. */
    void read(List<Node> wanted) {
        read.addAll(wanted);
        want(wanted);
        run();
    }

    /** Gives nodes their values on the card of the trainer that has run their recording. */
    void leaveOnCard(List<Node> wanted) {
        card = recording.card;
        wanted.forEach(this::need);
        outputs.addAll(wanted);
        HeldResults.leaveOnCard(given);
        run();
    }

    /** Gives a value to those of these readers that have yet to run. */
    void runReaders(List<Node> readers, List<Node> wanted) {
        readers.stream().filter(reader -> !reader.ran).forEach(this::need);
        // Statistics cannot be moved by weights that have changed.
        readers.stream().filter(recording.variables.unmoved::contains).forEach(this::move);
        read(wanted);
    }

    /** Also pursues the goal, moves batch statistics, and runs all that reads a variable. */
    void finish(List<Node> wanted) {
        if (goal != null) {
            aim();
        }
        recording.variables.unmoved.forEach(this::move);
        for (Node reader : recording.variables.readers) {
            if (!reader.ran) {
                need(reader);
            }
        }
        want(wanted);
        if (recording.purpose != Recording.Purpose.BRIEF && (goal != null || !computed.isEmpty())) {
            boolean predicts = recording.purpose == Recording.Purpose.PREDICTING;
            for (Node node : recording.kept.pendingNodes(!predicts)) {
                if ((predicts || node.isSmall())
                        && !node.stale
                        && (node.held == null || computed.contains(node))) {
                    want(List.of(node));
                }
            }
        }
        run();
    }

    /** Makes a Python block's call, or only looks at it. */
    BlockCall.Answer call(Node call) {
        need(call);
        Executor executor = choose();
        if (executor != null || recording.differentiates() || Recording.isLooking()) {
            return look(call, executor);
        }
        if (recording.variables.unmoved.contains(call)) {
            move(call);
        }
        called = call;
        run();
        return answer;
    }

    /** Returns a graph whose first arrays are these inputs, and runs nothing. */
    Executor.Request describe(List<Node> inputs, List<Node> results) {
        given.addAll(inputs);
        results.forEach(this::need);
        if (recording.hasRead) {
            throw new EngineException(
                    "The block cannot be exported, since it reads its arrays' values in Java. Use"
                            + " array operations, such as NDArrays.where, in place of Java's"
                            + " branches.");
        }
        GraphWriter graph = write(recording.home);
        graph.releaseVariables();
        return graph.list("outputs", results).request(null);
    }

    /** Nothing counts as run afterwards, and the devices keep no result. */
    private BlockCall.Answer look(Node call, Executor executor) {
        HeldResults.fetch(given);
        if (executor == null) {
            drawOnHost();
        }
        GraphWriter graph = write(executor).list("looked", List.of(call));
        listRows(graph, executor);
        try {
            return executor == null
                    ? new Computation(recording.placeOf(graph.nodes())).run(graph.request(null))
                    : new BlockCall.Answer(send(executor, graph, List.of()), null);
        } finally {
            graph.releaseVariables();
        }
    }

    private void aim() {
        if (goal.target() != null) {
            target = recording.nodeOf(goal.target());
            weight = goal.weight() == null ? null : recording.nodeOf(goal.weight());
            differentiate(target);
            if (recording.purpose == Recording.Purpose.COLLECTING) {
                Executor executor = choose();
                if (executor != null) {
                    recording.rows.find(executor);
                    for (Keeper keeper : keepers()) {
                        Double own = keeper.weighExactly(goal.target());
                        if (own != null && keeper.executor() == executor) {
                            weight = recording.nodeOf(own);
                        }
                    }
                }
            }
            need(target);
            need(weight);
        }
        for (Score score : goal.scores()) {
            scores.add(recording.nodeOf(score.sum()));
            scores.add(score.weight() == null ? null : recording.nodeOf(score.weight()));
        }
        scores.forEach(this::need);
    }

    /**
     * Autograd needs the whole path in one run, so nodes on it that were read earlier run again.
     * They give the same values, since random nodes are never on it and statistics move only once.
     */
    private void differentiate(Node from) {
        List<Node> path = new ArrayList<>();
        Deque<Node> next = new ArrayDeque<>(List.of(from));
        while (!next.isEmpty()) {
            Node node = next.pop();
            if (node.recording == recording && node.needsGradient) {
                if (node.variable != null) {
                    learning.add(node);
                } else if (computed.add(node)) {
                    path.add(node);
                    node.origin = null;
                    Collections.addAll(next, operandsOf(node));
                }
            }
        }
        for (Node node : path) {
            needAll(node.operands);
            if (MovesInBackward.includes(node)) {
                moving.add(node);
            }
        }
    }

    private void move(Node node) {
        moving.add(node);
        computed.add(node);
        given.remove(node);
        needAll(operandsOf(node));
    }

    private void want(List<Node> wanted) {
        for (Node node : wanted) {
            Limits.requireFit(node.shape, node.type);
            if (!node.isOnHost()) {
                need(node);
                outputs.add(node);
            }
        }
    }

    private void needAll(Node[] nodes) {
        for (Node node : nodes) {
            need(node);
        }
    }

    private void need(Node root) {
        if (root == null || computed.contains(root)) {
            return;
        }
        Deque<Node> next = new ArrayDeque<>();
        next.push(root);
        while (!next.isEmpty()) {
            Node node = next.pop();
            if (computed.contains(node) || given.contains(node)) {
                continue;
            }
            if (node.recording != recording
                    || node.hasValue()
                    || node.variable != null
                    || node.scalar != null) {
                given.add(node);
            } else {
                computed.add(node);
                Collections.addAll(next, operandsOf(node));
            }
        }
    }

    private static Node[] operandsOf(Node node) {
        if (node.operands == null) {
            throw new IllegalStateException(
                    "An array of shape "
                            + node.shape
                            + " that was made inside a block or a loss has lost its values, since"
                            + " training has gone on without it. To keep one, call detach() or"
                            + " attach(manager) on it where it is made.");
        }
        if (node.stale) {
            throw new IllegalStateException(
                    "An array of shape "
                            + node.shape
                            + " is needed again, but weights that it was computed from have changed"
                            + " since. Call backward before step, or run the forward pass again.");
        }
        return node.operands;
    }

    private void run() {
        // A call that ran again for its other outputs might draw other random numbers.
        for (Node call : computed.stream().filter(node -> node.call != null).toList()) {
            call.call.outputs.stream().filter(output -> !output.ran).forEach(this::need);
        }
        HeldResults.fetch(given);
        outputs.removeIf(node -> node.isOnHost() || !computed.contains(node));
        if (computed.isEmpty() && goal == null) {
            return;
        }
        recording.hasRead = true;
        Executor executor = choose();
        if (executor == null) {
            drawOnHost();
        }
        if (executor == null && computed.isEmpty() && goal == null) {
            return;
        }
        List<Node> held =
                executor == null ? List.of() : HeldResults.choose(recording, computed, executor);
        if (executor == null && recording.purpose != Recording.Purpose.BRIEF) {
            keepReaders();
        }
        List<Node> watched = new ArrayList<>(learning);
        watched.removeIf(node -> executor != null && executor.indexOf(node.variable) >= 0);
        GraphWriter graph = write(executor);
        List<Node> results = new ArrayList<>(outputs);
        results.sort(Node.AS_RECORDED);
        graph.list("outputs", results)
                .list("watched", watched)
                .list("moved", graph.moved())
                .list("kept", held);
        graph.list("scores", scores).list("goal", Arrays.asList(target, weight));
        graph.list("called", called == null ? List.of() : List.of(called));
        listRows(graph, executor);
        announceGradients();
        // The watched variables' gradients, and then the moved statistics.
        List<Node> others =
                Stream.concat(watched.stream(), graph.moved().stream())
                        .map(leaf -> Node.like(leaf).hold())
                        .toList();
        try {
            try {
                if (executor == null) {
                    compute(graph, results, others, watched.size());
                } else {
                    Iterator<Payload> arrays = send(executor, graph, held).iterator();
                    Stream.concat(results.stream(), others.stream())
                            .forEach(node -> node.fill(arrays.next().buffer()));
                }
            } finally {
                graph.releaseVariables();
            }
            computed.forEach(node -> node.ran = true);
            recording.variables.unmoved.removeAll(moving);
            deliver(watched, graph.moved(), others.iterator());
        } finally {
            others.forEach(Node::release);
        }
    }

    private void listRows(GraphWriter graph, Executor executor) {
        if (executor != null && recording.purpose == Recording.Purpose.COLLECTING) {
            recording.rows.find(executor);
        }
        graph.list("rows", recording.rows.among(graph.nodes(), given));
    }

    /** They cannot be computed again once a variable changes. */
    private void keepReaders() {
        recording.variables.readers.stream()
                .filter(
                        node ->
                                computed.contains(node)
                                        && !node.hasValue()
                                        && !node.operation.equals("call")
                                        && node.bytes() <= MOST_BYTES_ON_HOST)
                .forEach(outputs::add);
    }

    private void deliver(List<Node> watched, List<Node> moved, Iterator<Node> values) {
        if (!watched.isEmpty()) {
            List<Node.Origin> companions =
                    learning.stream().map(node -> node.origin).filter(Objects::nonNull).toList();
            watched.forEach(node -> addGradient(node.variable, values.next(), companions));
        }
        for (Node statistic : moved) {
            ByteBuffer newer = values.next().payload().buffer();
            Variable.of(statistic.variable).write(Buffers.view(newer, (int) statistic.bytes()));
        }
    }

    /** Runs the graph on the device of its arrays. */
    private void compute(GraphWriter graph, List<Node> results, List<Node> others, int gradients) {
        Place place = card == null ? recording.placeOf(graph.nodes()) : card;
        Computation computation = new Computation(place);
        results.forEach(node -> computation.expect(node, node.isSmall() || read.contains(node)));
        for (int i = 0; i < others.size(); i++) {
            computation.expect(others.get(i), i >= gradients || !place.isGpu());
        }
        if (called != null) {
            computation.expectCall();
        }
        answer = computation.run(graph.request(goal));
    }

    private List<Payload> send(Executor executor, GraphWriter graph, List<Node> held) {
        // Gradients that go back to their devices are no new batch, and end nothing.
        if (recording.isOpen()
                && !(recording.purpose == Recording.Purpose.TRAINING && recording.rows.isEmpty())) {
            if (recording.purpose == Recording.Purpose.INFERENCE) {
                executor.parked().forEach(Recording::keepPredictions);
            }
            Retirement.retireAll(executor.parked());
        }
        Executor.Ran ran = executor.run(graph.request(goal));
        recording.card = executor.card();
        recording.runs.add(new Node.Held(executor, ran.run(), -1));
        held.forEach(
                node -> node.held = new Node.Held(executor, ran.run(), graph.positionOf(node)));
        return ran.arrays();
    }

    private static void addGradient(
            HostArray variable, Node gradient, List<Node.Origin> companions) {
        if (variable.hasGradient()) {
            variable.gradient().add(gradient);
            variable.gradient().noteCompanions(companions);
        }
    }

    private Set<Keeper> keepers() {
        Set<Keeper> keepers = new LinkedHashSet<>(); // In the same order on every rank.
        learning.forEach(node -> keepers.add(node.variable.keeper()));
        keepers.remove(null);
        return keepers;
    }

    private void announceGradients() {
        Set<Keeper> keepers = keepers();
        keepers.forEach(keeper -> keeper.expectGradients(keepers));
        for (Node node : learning) {
            if (node.variable.hasGradient()) {
                node.variable.gradient().noteReached();
            }
        }
    }

    private GraphWriter write(Executor executor) {
        return new GraphWriter(executor, given, computed, moving, target != null);
    }

    /** The devices that hold most of the weights in the graph run it, and are sent the others. */
    private Executor choose() {
        if (goal != null && recording.home != null) {
            return recording.home;
        }
        Map<Executor, Double> bytes = new LinkedHashMap<>();
        for (Node node : learning.isEmpty() ? given : learning) {
            Keeper keeper = node.variable == null ? null : node.variable.keeper();
            if (node.variable != null
                    && recording.home != null
                    && recording.home.indexOf(node.variable) >= 0) {
                return recording.home;
            }
            if (keeper != null && recording.differentiates()) {
                bytes.merge(keeper.executor(), node.bytes(), Double::sum);
            }
        }
        if (!bytes.isEmpty()) {
            return Collections.max(bytes.entrySet(), Map.Entry.comparingByValue()).getKey();
        }
        boolean draws =
                computed.stream().anyMatch(Node::isRandom)
                        && given.stream().anyMatch(recording.rows::contains);
        return draws ? recording.home : null;
    }

    /** Without devices, noise comes from Java's own streams, which follow the seed. */
    private void drawOnHost() {
        List<Node> random =
                computed.stream().filter(Node::isRandom).sorted(Node.AS_RECORDED).toList();
        for (Node node : random) {
            node.fill(Creation.draw(node));
            computed.remove(node);
            outputs.remove(node);
            given.add(node);
        }
    }
}
