package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.UnaryOperator;
import java.util.stream.Collectors;

/** How a recorded loss grows with more rows: the sums that it adds up, and their divisors. */
public final class Growth {
    private static final Term FIXED = new Term(true, null, false);
    private static final Term PLAIN = new Term(false, null, false);
    private static final Term UNKNOWN = new Term(false, new Divisor(null, null, -1), false);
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
    private final Map<Node, Set<Term>> terms = new HashMap<>();
    private final Map<Node, Integer> powers = new HashMap<>();
    private final Set<Node> ofNothing = new HashSet<>();
    private final List<Divisor> counts = new ArrayList<>();
    private final boolean numbersCount;
    private final Set<Term> all;
    private final List<Term> ofRows;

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
     * A part of a node: a sum over rows, or what is yet to be summed.
     *
     * @param isFixed whether it is the same for any rows, but for its divisor
     * @param divisor null if it has none
     * @param isScaled whether one of Java's numbers multiplies it
     */
    private record Term(boolean isFixed, Divisor divisor, boolean isScaled) {
        Term onEachRow() {
            return new Term(false, divisor, isScaled);
        }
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
            if (numbers.countsNothing(i)) {
                ofNothing.add(numbers.nodes.get(i));
            }
        }
        for (Node node : flow.operations) {
            Set<Term> own = follow(node);
            boolean isPerRow = !isFixed(node) && !isReduced(node);
            terms.put(node, isPerRow ? each(own, Term::onEachRow) : own);
        }
        all = new Linearity(loss).isZero() ? Set.of() : termsOf(flow.recording.nodeOf(loss));
        ofRows = all.stream().filter(term -> !term.isFixed || term.divisor != null).toList();
    }

    public Form form() {
        if (ofRows.isEmpty()) {
            return Form.CONSTANT;
        }
        Divisor first = divisor();
        if (first == UNKNOWN.divisor || ofRows.stream().anyMatch(term -> term.divisor != first)) {
            return Form.OTHER;
        }
        if (first == null) {
            return Form.SUM;
        }
        return first == Divisor.ROWS ? Form.MEAN_OF_ROWS : Form.MEAN_OF_ITEMS;
    }

    /** Tells whether it is a zero, or a mean of nothing, which stands for a batch of padding. */
    public boolean isNothing() {
        return all.isEmpty();
    }

    /** Tells whether it has a sum over rows that none of Java's numbers can make a mean. */
    public boolean hasPlainSum() {
        return all.contains(PLAIN);
    }

    /** Tells whether it has a sum over rows that one of Java's numbers might make a mean. */
    public boolean hasScaledSum() {
        return ofRows.stream().anyMatch(term -> term.divisor == null && term.isScaled);
    }

    /** Tells whether it divides a term that owes nothing to the rows by their number. */
    public boolean dividesAConstant() {
        return ofRows.stream().anyMatch(Term::isFixed);
    }

    /** Tells whether it is a mean over rows whose sums are all over one number of elements. */
    public boolean isOnePlainMean() {
        return form() == Form.MEAN_OF_ROWS && elements() != null;
    }

    /** Tells whether a number is applied to sums over rows that nothing has divided. */
    public boolean leavesASum(Numbers numbers, int index) {
        return termsOf(numbers.uses.get(index)).stream().allMatch(term -> term.divisor == null);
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
        return ofRows.get(0).divisor;
    }

    boolean isFixed(Node node) {
        return flow.of(node).kind() == RowFlow.Kind.FIXED;
    }

    private boolean isReduced(Node node) {
        return flow.of(node).kind() == RowFlow.Kind.REDUCED;
    }

    private Set<Term> termsOf(Node node) {
        Set<Term> known = terms.get(node);
        if (known != null) {
            return known;
        }
        if (!isFixed(node)) {
            return Set.of(PLAIN);
        }
        Number number = Numbers.valueOf(node);
        return number != null && number.doubleValue() == 0 ? Set.of() : Set.of(FIXED);
    }

    private Set<Term> follow(Node node) {
        Node first = node.operands[0];
        Node last = node.operands[node.operands.length - 1];
        if (LINEAR.contains(node.operation)) {
            Set<Term> joined = new HashSet<>();
            List.of(node.operands).forEach(operand -> joined.addAll(termsOf(operand)));
            return joined;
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
            Set<Term> scaled = scaled(node, isLast ? first : last, number, powers.get(number));
            // A mean stays a term, since its factor may be annealed from zero.
            return termsOf(number).isEmpty() ? withDivisors(scaled) : scaled;
        }
        if (multiplies) {
            return product(first, termsOf(first), last, termsOf(last));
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
    private Set<Term> ofFunction(Node node, Node... operands) {
        if (isFixed(node)) {
            return Set.of(FIXED);
        }
        boolean isKnown = !isReduced(node) || node.operation.equals("cross_entropy");
        for (Node operand : operands) {
            isKnown &= !isReduced(operand);
            isKnown &= termsOf(operand).stream().allMatch(term -> term.divisor == null);
        }
        return Set.of(isKnown ? PLAIN : UNKNOWN);
    }

    private Set<Term> product(Node a, Set<Term> ours, Node b, Set<Term> theirs) {
        boolean isOfSums = isReduced(a) || isReduced(b);
        Set<Term> found = new HashSet<>();
        for (Term x : ours) {
            for (Term y : theirs) {
                boolean isKnown = x.divisor == null || y.divisor == null;
                isKnown &= !isOfSums || x.isFixed || y.isFixed;
                Divisor divisor = x.divisor == null ? y.divisor : x.divisor;
                Term term = new Term(x.isFixed && y.isFixed, divisor, x.isScaled || y.isScaled);
                found.add(isKnown ? term : UNKNOWN);
            }
        }
        return found;
    }

    private Set<Term> quotient(Node node, Node dividend, Node by) {
        Set<Term> own = termsOf(dividend);
        if (by.scalar instanceof Count count) {
            Node sum = Divisor.peeled(dividend);
            RowFlow.Rows summed = flow.of(flow.isOperation(sum) ? sum.operands[0] : by);
            if (!isReduced(sum) || summed.kind() != RowFlow.Kind.ON_AN_AXIS) {
                return count.get() == 0 ? Set.of() : own;
            }
            Node mask = summed.part();
            return over(node, own, mask == null ? Divisor.ROWS : new Divisor(by, by, 0, 1, mask));
        }
        if (powers.containsKey(by)) {
            return scaled(node, dividend, by, -powers.get(by));
        }
        if (by.shape.size() == 1 && !by.needsGradient && !isFixed(node)) {
            Divisor count = Divisor.of(by);
            Set<Term> counted = termsOf(count.sum());
            if (isReduced(by) ? areAllOver(counted, null) : isMadeInJava(count.sum())) {
                return over(node, own, count);
            }
            if (areAllOver(counted, Divisor.ROWS) && areAllOver(own, Divisor.ROWS)) {
                return over(node, Set.of(PLAIN), new Divisor(by, by, 0, flow.rows, null));
            }
        }
        return product(dividend, own, by, ofFunction(by, by));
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

    private static boolean areAllOver(Set<Term> terms, Divisor divisor) {
        return !terms.isEmpty()
                && terms.stream().allMatch(term -> !term.isFixed && term.divisor == divisor);
    }

    private Set<Term> scaled(Node node, Node array, Node number, int power) {
        Set<Term> own = termsOf(array);
        if (node.operation.equals("div") && ofNothing.contains(number)) {
            double floor = Numbers.valueOf(number).doubleValue();
            return over(node, own, new Divisor(number, Node.scalar(0, number.type), floor));
        }
        if (power < 0) {
            double value = Numbers.valueOf(number).doubleValue();
            double count = node.operation.equals("div") ? value : 1 / value;
            Node items = Node.scalar(count, number.type);
            return over(node, own, numbersCount ? new Divisor(items, items, 0) : Divisor.ROWS);
        }
        if (power > 0) {
            return each(own, term -> term.isFixed ? term : isOverANumber(term) ? PLAIN : UNKNOWN);
        }
        boolean isSign = Numbers.valueOf(number).doubleValue() == -1;
        return isSign ? own : each(own, term -> new Term(term.isFixed, term.divisor, true));
    }

    private static boolean isOverANumber(Term term) {
        Divisor divisor = term.divisor;
        return divisor == Divisor.ROWS
                || divisor != null && divisor.raised() != null && divisor.raised().scalar != null;
    }

    private Set<Term> over(Node node, Set<Term> own, Divisor count) {
        Divisor known = counts.stream().filter(count::isSameAs).findFirst().orElse(count);
        counts.add(known);
        divisions.put(node, known);
        return each(
                own,
                term -> term.divisor == null ? new Term(term.isFixed, known, false) : UNKNOWN);
    }

    /** Tells whether a node is such as {@code where(n.gt(0), sum.div(n), zero)}. */
    private boolean isGuardedMean(Node node) {
        if (!node.operation.equals("where") || !flow.isOperation(node.operands[0])) {
            return false;
        }
        Node tested = Divisor.peeled(node.operands[0].operands[0]);
        boolean isFirst = termsOf(node.operands[2]).isEmpty();
        Divisor count = divisions.get(node.operands[isFirst ? 1 : 2]);
        return termsOf(node.operands[isFirst ? 2 : 1]).isEmpty()
                && count != null
                && count.items() != null
                && Divisor.areSame(Divisor.peeled(count.sum()), tested);
    }

    private static Set<Term> withDivisors(Set<Term> terms) {
        return terms.stream().filter(term -> term.divisor != null).collect(Collectors.toSet());
    }

    private static Set<Term> each(Set<Term> terms, UnaryOperator<Term> change) {
        return terms.stream().map(change).collect(Collectors.toSet());
    }
}
