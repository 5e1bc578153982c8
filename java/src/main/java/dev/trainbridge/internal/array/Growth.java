package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Stream;

/** How a recorded loss grows with more rows: the sums that it adds up, and their divisors. */
public final class Growth {
    private static final Set<String> LINEAR =
            Set.of(
                    "add",
                    "sub",
                    "neg",
                    "sum",
                    "cast",
                    "copy",
                    "detach",
                    "reshape",
                    "transpose",
                    "broadcast",
                    "narrow",
                    "concat");

    final Map<Node, Divisor> divisions = new HashMap<>(); // By the node that divides.

    private final RowFlow flow;
    private final Map<Node, Terms> terms = new HashMap<>();
    private final Map<Node, Integer> powers = new HashMap<>();
    private final Map<Node, Divisor> raised = new HashMap<>(); // By the number that is a floor.
    private final List<Divisor> counts = new ArrayList<>();
    private final boolean numbersCount;
    private final Terms all;
    private final List<Terms.Term> ofRows;

    /** How a loss's batches combine. */
    public enum Form {
        /** It owes nothing to the rows. */
        CONSTANT,
        SUM,
        MEAN_OF_ROWS,
        /** A sum over a count of items, such as the labels that are not padding. */
        MEAN_OF_ITEMS,
        OTHER
    }

    /**
     * Reads a scalar of the current recording.
     *
     * @param powers one for each of the {@link Numbers}
     * @param numbersCount whether those that grow count items, and not just the rows
     */
    public Growth(NDArray loss, Numbers numbers, int[] powers, boolean numbersCount) {
        flow = numbers.flow;
        this.numbersCount = numbersCount;
        for (int i = 0; i < powers.length; i++) {
            this.powers.put(numbers.nodes.get(i), powers[i]);
            raised.put(numbers.nodes.get(i), numbers.raisedCount(i));
        }
        for (Node node : flow.operations) {
            Terms own = follow(node);
            boolean isPerRow = !isFixed(node) && !isReduced(node);
            terms.put(node, isPerRow ? own.onEachRow() : own);
        }
        all = new Linearity(loss).isZero() ? Terms.ZERO : termsOf(flow.recording.nodeOf(loss));
        ofRows = all.ofRows();
    }

    public Form form() {
        if (ofRows.isEmpty()) {
            return Form.CONSTANT;
        }
        Divisor first = divisor();
        if (first == Terms.Term.UNKNOWN.divisor()
                || ofRows.stream().anyMatch(term -> term.divisor() != first)) {
            return Form.OTHER;
        }
        if (first == null) {
            return Form.SUM;
        }
        return first == Divisor.ROWS ? Form.MEAN_OF_ROWS : Form.MEAN_OF_ITEMS;
    }

    /** Tells whether it is a zero, or a mean of nothing, which stands for a batch of padding. */
    public boolean isNothing() {
        return all.isZero();
    }

    /** Tells whether it has a sum over rows that none of Java's numbers can make a mean. */
    public boolean hasPlainSum() {
        return ofRows.contains(Terms.Term.PLAIN);
    }

    /** Tells whether it has a sum over rows that one of Java's numbers might make a mean. */
    public boolean hasScaledSum() {
        return ofRows.stream().anyMatch(term -> term.divisor() == null && term.isScaled());
    }

    /** Tells whether it is a mean over rows, all of which Java's numbers might make a sum. */
    public boolean isScaledMean() {
        return form() == Form.MEAN_OF_ROWS && ofRows.stream().allMatch(Terms.Term::isScaled);
    }

    /** Tells whether it divides a term that owes nothing to the rows by their number. */
    public boolean dividesAConstant() {
        return ofRows.stream().anyMatch(Terms.Term::isFixed);
    }

    /** Tells whether it is a mean over rows whose sums are all over one number of elements. */
    public boolean isOnePlainMean() {
        return form() == Form.MEAN_OF_ROWS && elements() != null;
    }

    /** Tells whether a number is applied to sums over rows that nothing has divided. */
    public boolean leavesASum(Numbers numbers, int index) {
        return termsOf(numbers.uses.get(index)).areUndivided();
    }

    /** Returns the number by which all its plain means divide, or null. */
    Node elements() {
        Node found = null;
        for (Node node : divisions.keySet()) {
            Node by = node.operands[node.operands.length - 1];
            boolean isPlain = node.operation.equals("div") && by.scalar != null && isReduced(node);
            if (!isPlain || found != null && !Divisor.areSame(found, by)) {
                return null;
            }
            found = by;
        }
        return found;
    }

    Divisor divisor() {
        return ofRows.get(0).divisor();
    }

    boolean isFixed(Node node) {
        return flow.of(node).kind() == RowFlow.Kind.FIXED;
    }

    private boolean isReduced(Node node) {
        return flow.of(node).kind() == RowFlow.Kind.REDUCED;
    }

    private Terms termsOf(Node node) {
        Terms known = terms.get(node);
        if (known != null) {
            return known;
        }
        if (!isFixed(node)) {
            return Terms.PLAIN;
        }
        Number number = Numbers.valueOf(node);
        return number != null && number.doubleValue() == 0 ? Terms.ZERO : Terms.FIXED;
    }

    private Terms follow(Node node) {
        Node first = node.operands[0];
        Node last = node.operands[node.operands.length - 1];
        if (LINEAR.contains(node.operation)) {
            return Stream.of(node.operands).map(this::termsOf).reduce(Terms::plus).orElseThrow();
        }
        if (node.operation.equals("div")) {
            return quotient(node, first, last);
        }
        if (isPower(node, -1) && isReduced(node)) {
            return quotient(node, last, first); // The exponent stands for any constant.
        }
        boolean multiplies = node.operation.equals("mul") || node.operation.equals("matmul");
        boolean squares =
                node.operation.equals("square") || multiplies && first == last || isPower(node, 2);
        if (squares && underRoot(first) != null) {
            return termsOf(underRoot(first));
        }
        if (multiplies && (powers.containsKey(first) || powers.containsKey(last))) {
            boolean isLast = powers.containsKey(last);
            Node number = isLast ? last : first;
            Terms scaled = scaled(node, isLast ? first : last, number, powers.get(number));
            // A mean stays a term, since its factor may be annealed from zero.
            return termsOf(number).isZero() ? scaled.onlyMeans() : scaled;
        }
        if (multiplies) {
            return product(first, last, termsOf(last));
        }
        if (isGuardedMean(node)) {
            return termsOf(isFixed(last) ? node.operands[1] : last);
        }
        boolean selects = node.operation.equals("take") && !isReduced(node);
        return selects ? termsOf(first) : ofFunction(node, node.operands);
    }

    /** Returns what a node is the square root of, or null. That of a norm has a guard for zero. */
    private static Node underRoot(Node root) {
        Node node = Divisor.peeled(root);
        if (Divisor.is(node, "mul")
                && Divisor.is(node.operands[0], "sqrt")
                && Divisor.is(node.operands[1], "sign")) {
            return node.operands[1].operands[0];
        }
        return Divisor.is(node, "sqrt") ? node.operands[0] : null;
    }

    private static boolean isPower(Node node, double exponent) {
        Number number = node.operation.equals("pow") ? Numbers.valueOf(node.operands[1]) : null;
        return number != null && number.doubleValue() == exponent;
    }

    /** Anything may be done to each row, but only what is linear to a sum of them. */
    private Terms ofFunction(Node node, Node... operands) {
        if (isFixed(node)) {
            return Terms.FIXED;
        }
        boolean isKnown = !isReduced(node) || node.operation.equals("cross_entropy");
        for (Node operand : operands) {
            isKnown &= !isReduced(operand);
            isKnown &= termsOf(operand).areUndivided();
        }
        return isKnown ? Terms.PLAIN : Terms.UNKNOWN;
    }

    private Terms product(Node a, Node b, Terms ofB) {
        return termsOf(a).times(ofB, isReduced(a) || isReduced(b));
    }

    private Terms quotient(Node node, Node dividend, Node by) {
        Terms own = termsOf(dividend);
        if (by.scalar instanceof Count count) {
            Node sum = Divisor.peeled(dividend);
            RowFlow.Rows summed = flow.of(flow.isOperation(sum) ? sum.operands[0] : by);
            if (!isReduced(sum) || summed.kind() != RowFlow.Kind.ON_AN_AXIS) {
                return count.get() == 0 ? Terms.ZERO : own;
            }
            Node mask = summed.part();
            return over(node, own, mask == null ? Divisor.ROWS : new Divisor(by, by, 0, 1, mask));
        }
        if (powers.containsKey(by)) {
            return scaled(node, dividend, by, -powers.get(by));
        }
        if (by.shape.size() == 1 && !by.needsGradient && !isFixed(node)) {
            Divisor count = Divisor.of(by);
            Terms counted = termsOf(count.sum());
            if (isReduced(by) ? counted.areSumsOver(null) : isMadeInJava(count.sum())) {
                return over(node, own, count);
            }
            if (counted.areSumsOver(Divisor.ROWS) && own.areSumsOver(Divisor.ROWS)) {
                return over(node, Terms.PLAIN, new Divisor(by, by, 0, flow.rows, null));
            }
        }
        return product(dividend, by, ofFunction(by, by));
    }

    /** Tells whether a node sums counts that Java has made, and not such as class weights. */
    private boolean isMadeInJava(Node sum) {
        Node data = Divisor.is(sum, "sum") ? Divisor.peeled(sum.operands[0]) : sum;
        if (data == sum || data.recording != null || data.shape.isScalar()) {
            return false;
        }
        return data.shape.size() == 1
                || data.shape.head() % flow.rows == 0
                        && (flow.rows == 1 ? data.shape.head() == 1 : !isUsedOnEachRow(data));
    }

    private boolean isUsedOnEachRow(Node data) {
        return flow.operations.stream()
                .filter(node -> !isFixed(node) && !isReduced(node))
                .flatMap(node -> List.of(node.operands).stream())
                .anyMatch(operand -> Divisor.peeled(operand) == data);
    }

    private Terms scaled(Node node, Node array, Node number, int power) {
        Terms own = termsOf(array);
        if (raised.get(number) != null) {
            return over(node, own, raised.get(number));
        }
        if (power < 0) {
            double value = Numbers.valueOf(number).doubleValue();
            double count = node.operation.equals("div") ? value : 1 / value;
            Node items = Node.scalar(count, number.type);
            return over(node, own, numbersCount ? new Divisor(items, items, 0) : Divisor.ROWS);
        }
        if (power > 0) {
            return own.timesTheRows();
        }
        boolean isSign = Numbers.valueOf(number).doubleValue() == -1;
        return isSign ? own : own.timesAConstant();
    }

    private Terms over(Node node, Terms own, Divisor count) {
        Divisor known = counts.stream().filter(count::isSameAs).findFirst().orElse(count);
        counts.add(known);
        divisions.put(node, known);
        return own.over(known);
    }

    /** Tells whether a node is such as {@code where(n.gt(0), sum.div(n), zero)}. */
    private boolean isGuardedMean(Node node) {
        if (!node.operation.equals("where") || !flow.isOperation(node.operands[0])) {
            return false;
        }
        Node tested = Divisor.peeled(node.operands[0].operands[0]);
        boolean isFirst = termsOf(node.operands[2]).isZero();
        Divisor count = divisions.get(node.operands[isFirst ? 1 : 2]);
        return termsOf(node.operands[isFirst ? 2 : 1]).isZero()
                && count != null
                && count.items() != null
                && Divisor.areSame(Divisor.peeled(count.sum()), tested);
    }
}
