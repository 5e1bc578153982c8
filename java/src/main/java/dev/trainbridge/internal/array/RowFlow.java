package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Deque;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/** What becomes of a batch's rows on the way to some results of the current recording. */
public final class RowFlow {
    private static final Rows NONE = new Rows(Kind.FIXED, 0, 0, null, null);

    final Recording recording = Recording.current();
    final List<Node> operations = new ArrayList<>(); // As recorded.
    final Map<Node, Rows> given = new HashMap<>();
    final long rows;

    private final List<Node> results;
    private final Map<Node, Rows> found = new HashMap<>();
    // Data that is used row by row, with the number of rows.
    private final Map<Node, Long> unmarked = new HashMap<>();
    private boolean isFollowed; // Some callers need only the operations.

    enum Kind {
        /** It is the same for any rows. */
        FIXED,
        ON_AN_AXIS,
        ONE_ROW,
        /** It is of all the rows together. */
        REDUCED
    }

    /**
     * A node's rows.
     *
     * @param part the slice that took one row, or the mask that took some, or null
     * @param mixer the first operation but a sum that needed all the rows at once, or null
     */
    record Rows(Kind kind, int axes, long count, Node part, Node mixer) {}

    /** Follows the rows from the arrays that the recording has marked. */
    public RowFlow(List<NDArray> results) {
        this(results, List.of(), new int[0], Recording.current().rows.count());
    }

    /** Follows them from these arrays too, which have so many rows on these axes, or -1 if none. */
    public RowFlow(List<NDArray> results, List<NDArray> arrays, int[] axes, long rows) {
        this(nodesOf(results), rows, nodesOf(arrays), axes);
    }

    RowFlow(Node result) {
        this(List.of(result), Recording.current().rows.count(), List.of(), new int[0]);
    }

    private RowFlow(List<Node> results, long rows, List<Node> arrays, int[] axes) {
        this.rows = rows;
        this.results = results;
        for (int i = 0; i < axes.length; i++) {
            if (axes[i] >= 0) {
                given.put(arrays.get(i), onAxes(1 << axes[i], rows));
            }
        }
        Set<Node> seen = new HashSet<>();
        Deque<Node> next = new ArrayDeque<>(results);
        while (!next.isEmpty()) {
            Node node = next.pop();
            if (isOperation(node) && seen.add(node)) {
                operations.add(node);
                Collections.addAll(next, node.operands);
            }
        }
        operations.sort(Node.AS_RECORDED);
    }

    /** Returns the axis on which each of a batch's labels or predictions has its rows, or -1. */
    public static int[] axesOf(List<NDArray> arrays, long rows) {
        return arrays.stream().mapToInt(array -> axisOf(array, rows)).toArray();
    }

    /** Returns how many rows the batch has. */
    public long rows() {
        return rows;
    }

    /** Names an operation, other than a sum, that needs all the rows at once, or returns null. */
    public String mixer() {
        return results.stream()
                .map(result -> of(result).mixer)
                .filter(Objects::nonNull)
                .map(this::describe)
                .findFirst()
                .orElse(null);
    }

    /** Tells whether a result is a sum or a mean over the rows, or comes of one. */
    public boolean reduces() {
        return results.stream().anyMatch(result -> of(result).kind == Kind.REDUCED);
    }

    /** Tells whether rows reach the results by any way but through the given arrays. */
    public boolean bypassesGiven() {
        return operations.stream()
                .flatMap(node -> List.of(node.operands).stream())
                .filter(node -> !given.containsKey(node))
                .anyMatch(node -> recording.rows.contains(node) || node.isOfOneRank);
    }

    /** Notes what a rank's block has kept of its rows together, which no later pass may use. */
    public static void markWhatIsKept() {
        Recording recording = Recording.current();
        List<Node> kept = recording.kept.pendingNodes();
        kept.removeIf(recording.kept::isHandedOut);
        RowFlow flow = new RowFlow(kept, recording.rows.count(), List.of(), new int[0]);
        for (Node node : kept) {
            node.isOfOneRank = flow.of(node).kind == Kind.REDUCED || flow.of(node).mixer != null;
        }
    }

    /** Tells whether the rows are combined with their own positions: 0, 1, 2 and so on. */
    public boolean usesPositions() {
        followAll();
        return rows > 2 && unmarked.keySet().stream().anyMatch(this::isPositions);
    }

    /** Tells whether the results come of any array but weights. */
    boolean dependsOnData() {
        return operations.stream()
                .flatMap(node -> List.of(node.operands).stream())
                .anyMatch(node -> node.recording == null && !node.shape.isScalar());
    }

    Rows of(Node node) {
        followAll();
        Rows known = given.getOrDefault(node, found.get(node));
        if (known != null && known != NONE) {
            return known;
        }
        if (node.isOfOneRank && node.recording != recording) {
            return new Rows(Kind.REDUCED, 0, 0, null, node);
        }
        boolean isBatch = recording.rows.contains(node) || unmarked.containsKey(node);
        return isBatch ? onAxes(1, unmarked.getOrDefault(node, node.shape.head())) : NONE;
    }

    boolean isOperation(Node node) {
        return Linearity.isRecorded(node) && !given.containsKey(node);
    }

    private static List<Node> nodesOf(List<NDArray> arrays) {
        return arrays.stream().map(Recording.current()::nodeOf).toList();
    }

    private static int axisOf(NDArray array, long rows) {
        Shape shape = array.getShape();
        int axes = RowAxes.fitting(shape, rows);
        if (axes > 1 || axes == 1 && shape.head() != rows) {
            RowFlow flow = new RowFlow(List.of(array));
            Rows own = flow.of(flow.results.get(0));
            if (own.kind == Kind.ON_AN_AXIS) {
                axes = own.axes;
            } else if (shape.get(Integer.numberOfTrailingZeros(axes)) != rows) {
                axes = 0;
            }
        }
        return axes == 0 ? -1 : Integer.numberOfTrailingZeros(axes);
    }

    private static Rows onAxes(int axes, long count) {
        return new Rows(Kind.ON_AN_AXIS, axes, count, null, null);
    }

    private String describe(Node mixer) {
        if (mixer.operation.equals("output")) {
            return "a Python block whose output of shape " + mixer.shape + " has no axis of rows";
        }
        String remedy =
                mixer.operation.equals("take") ? " (to pick within each row, use gather)" : "";
        return mixer.recording == recording
                ? mixer.operation + ", with a result of shape " + mixer.shape + remedy
                : "what it has kept of an earlier batch";
    }

    private void followAll() {
        if (!isFollowed) {
            isFollowed = true;
            for (int known = -1; known < unmarked.size(); ) {
                known = unmarked.size();
                operations.forEach(node -> found.put(node, follow(node)));
            }
        }
    }

    private Rows follow(Node node) {
        Rows spread = null;
        Rows single = null;
        Node mixer = null;
        boolean isReduced = false;
        int common = -1;
        int any = 0;
        for (int i = 0; i < node.operands.length; i++) {
            Rows own = of(node.operands[i]);
            mixer = mixer == null ? own.mixer : mixer;
            isReduced |= own.kind == Kind.REDUCED;
            if (own.kind == Kind.ON_AN_AXIS) {
                int carried = RowAxes.carried(node, i, own.axes, own.count);
                spread = spread == null ? own : spread;
                common &= carried;
                any |= carried;
            } else if (own.kind == Kind.ONE_ROW) {
                single = single == null ? own : single;
                isReduced |= !startOf(own).equals(startOf(single));
            }
        }
        if (spread != null) {
            boolean mixes = isReduced || single != null || common == 0 && !sums(node, any);
            mixer = mixer == null && mixes ? node : mixer;
            if (any == 0) {
                return afterLosing(node, spread, mixer);
            }
            findUnmarked(node, common, spread.count);
            int axes = common == 0 ? any : common;
            return new Rows(Kind.ON_AN_AXIS, axes, spread.count, spread.part, mixer);
        }
        if (single != null && isReduced && node.operation.equals("concat")) {
            int axes = 1 << (Integer) node.attributes.get("axis");
            return new Rows(Kind.ON_AN_AXIS, axes, single.count, null, mixer);
        }
        if (isReduced) {
            return new Rows(Kind.REDUCED, 0, 0, null, mixer);
        }
        return single == null ? NONE : single;
    }

    private static boolean sums(Node node, int axesLeft) {
        return axesLeft == 0 && Set.of("sum", "cross_entropy", "matmul").contains(node.operation);
    }

    private static Object startOf(Rows single) {
        return single.part.attributes.get("start");
    }

    /** Rows that were moved or mixed are still followed, since a loss may go on to sum them. */
    private Rows afterLosing(Node node, Rows before, Node mixer) {
        int axes = before.axes;
        long count = before.count;
        Node part = before.part;
        switch (node.operation) {
            case "narrow" -> {
                if (node.shape.get((Integer) node.attributes.get("axis")) == 1) {
                    return new Rows(Kind.ONE_ROW, 0, count, node, mixer);
                }
            }
            case "take" -> {
                part = recording.rows.maskOf(node.operands[1]);
                count = 1; // Any number of them may be left.
            }
            case "reshape" -> axes = RowAxes.scattered(node.operands[0].shape, axes, node.shape);
            case "flip", "cumsum", "softmax", "log_softmax", "argsort", "concat", "gather" -> {}
            default -> axes = 0;
        }
        return new Rows(axes == 0 ? Kind.REDUCED : Kind.ON_AN_AXIS, axes, count, part, mixer);
    }

    /** Nobody marks the labels of a loop by hand, or a mask that Java has made of them. */
    private void findUnmarked(Node node, int axes, long count) {
        for (int i = 0; i < node.operands.length; i++) {
            if (couldBeBatch(node.operands[i], count)
                    && (RowAxes.carried(node, i, 1, count) & axes) != 0
                    && !node.operation.equals("call")) {
                markSources(node.operands[i], count, new HashSet<>());
            }
        }
    }

    private void markSources(Node node, long count, Set<Node> seen) {
        if (node.recording == null) {
            unmarked.put(node, count);
        } else if (isOperation(node) && seen.add(node)) {
            for (int i = 0; i < node.operands.length; i++) {
                if (couldBeBatch(node.operands[i], count)
                        && RowAxes.carried(node, i, 1, count) == 1) {
                    markSources(node.operands[i], count, seen);
                }
            }
        }
    }

    private boolean couldBeBatch(Node node, long count) {
        return count > 1
                && !node.shape.isScalar()
                && node.shape.head() % count == 0
                && of(node) == NONE;
    }

    private boolean isPositions(Node data) {
        return data.shape.size() == rows && data.isOnHost() && Values.arePositions(Values.of(data));
    }
}
