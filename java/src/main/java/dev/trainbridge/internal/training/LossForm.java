package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.Node;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.stream.IntStream;

/**
 * How a loss's values on the shards combine into its value on the batch.
 *
 * <p>A Java loss returns one number and does not say what kind. So it is traced twice, on some rows
 * and on twice as many, and each node is asked what doubling the rows would do to its value.
 */
public enum LossForm {
    /** A mean over rows, perhaps with a penalty added. */
    MEAN,
    /** A sum over rows. */
    SUM,
    /** One sum over another, such as a mean over the tokens that are not padding. */
    RATIO,
    /** Anything else, such as the root of a mean. Shards can only approximate it. */
    INSEPARABLE;

    private static final Set<String> LINEAR = Set.of("sum", "reshape", "neg", "cast", "add", "sub");

    private enum Kind {
        FIXED,
        PER_ROW,
        TOTAL,
        TANGLED
    }

    /** What a node is, and the factor by which it grows when every row comes twice. */
    private record Nature(Kind kind, double growth) {}

    /** Compares two traces of one program, the second on twice the rows, at the loss's node. */
    public static LossForm of(List<Node> nodes, List<Node> doubled, int loss) {
        List<Nature> natures = new ArrayList<>();
        for (int i = 0; i <= loss; i++) {
            if (i >= doubled.size()
                    || !nodes.get(i).operation().equals(doubled.get(i).operation())) {
                return INSEPARABLE;
            }
            natures.add(
                    natureOf(
                            nodes.get(i),
                            doubled.get(i),
                            IntStream.of(nodes.get(i).operands()).mapToObj(natures::get).toList()));
        }
        Nature result = natures.get(loss);
        if (result.kind != Kind.TANGLED && near(result.growth, 1)) {
            return MEAN;
        }
        if (isSum(result)) {
            return SUM;
        }
        Node top = nodes.get(loss);
        boolean ratio =
                top.operation().equals("div")
                        && IntStream.of(top.operands())
                                .mapToObj(natures::get)
                                .allMatch(LossForm::isSum);
        return ratio ? RATIO : INSEPARABLE;
    }

    private static Nature natureOf(Node node, Node doubled, List<Nature> operands) {
        boolean perRow = !node.shape().equals(doubled.shape());
        if (operands.isEmpty()) {
            double growth =
                    node.attributes().get("value") instanceof Number value
                                    && !perRow
                                    && value.doubleValue() != 0
                            ? ((Number) doubled.attributes().get("value")).doubleValue()
                                    / value.doubleValue()
                            : 1;
            return new Nature(perRow ? Kind.PER_ROW : Kind.FIXED, growth);
        }
        String operation = node.operation();
        List<Kind> kinds = operands.stream().map(Nature::kind).toList();
        double growth = growthOf(operation, operands);
        Kind kind = Kind.TANGLED;
        if (kinds.contains(Kind.TANGLED) || Double.isNaN(growth)) {
            return new Nature(kind, growth);
        } else if (perRow) {
            kind = kinds.contains(Kind.TOTAL) ? kind : Kind.PER_ROW;
        } else if (kinds.contains(Kind.PER_ROW)) {
            return new Nature(operation.equals("sum") ? Kind.TOTAL : kind, 2 * growth);
        } else if (!kinds.contains(Kind.TOTAL)) {
            kind = Kind.FIXED;
        } else if (LINEAR.contains(operation) || isScaling(operation, kinds)) {
            kind = Kind.TOTAL;
        }
        return new Nature(kind, growth);
    }

    /** Returns NaN where the result has no one factor, as for a sum plus a mean. */
    private static double growthOf(String operation, List<Nature> operands) {
        double first = operands.get(0).growth;
        if (operation.equals("mul") || operation.equals("div")) {
            return operation.equals("mul")
                    ? first * operands.get(1).growth
                    : first / operands.get(1).growth;
        }
        double common = LINEAR.contains(operation) ? first : 1;
        return operands.stream().allMatch(operand -> near(operand.growth, common))
                ? common
                : Double.NaN;
    }

    private static boolean isScaling(String operation, List<Kind> kinds) {
        return operation.equals("mul") && kinds.contains(Kind.FIXED)
                || operation.equals("div") && kinds.get(1) == Kind.FIXED;
    }

    private static boolean isSum(Nature nature) {
        return nature.kind == Kind.TOTAL && near(nature.growth, 2);
    }

    private static boolean near(double a, double b) {
        return Math.abs(a - b) < 1e-5;
    }
}
