package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.types.DataType;
import java.util.Set;

/**
 * Tells which operations cannot fail, once Java has checked their shapes. Only those may run later,
 * since a mistake must be thrown at the user's line. An index, an inverse or a division of whole
 * numbers fails by its values, and a layer by what an engine lacks.
 */
final class Deferrable {
    private static final int MOST_AXES = 4; // On MXNet. Some of its operations take no more.

    private static final Set<String> ON_ANY_TYPE =
            words("reshape transpose broadcast narrow concat flip copy detach cast where");
    private static final Set<String> ON_WHOLE_NUMBERS =
            words("add sub mul eq neq gt gte lt lte maximum minimum");
    private static final Set<String> ON_REALS =
            words(
                    "add sub mul div pow mod eq neq gt gte lt lte sign floor ceil neg abs square"
                        + " sqrt exp log relu sigmoid tanh softplus sin cos tan asin acos atan sinh"
                        + " cosh asinh acosh atanh erf erfinv lgamma sum max min prod argmax"
                        + " argsort cumsum softmax log_softmax matmul linear maximum minimum");

    private Deferrable() {}

    static boolean test(Node node) {
        boolean isMxnet = node.place.engine().equals("MXNet");
        boolean areReal = true;
        boolean areWhole = true;
        for (Node operand : node.operands) {
            int axes = Math.max(operand.shape.dimension(), node.shape.dimension());
            if (operand.shape.size() == 0
                    || axes > (isMxnet ? MOST_AXES : 2 * MOST_AXES)
                    || !fits(operand)) {
                return false;
            }
            areReal &= operand.type.isFloating();
            areWhole &= operand.type == DataType.INT32 || operand.type == DataType.INT64;
        }
        if (ON_ANY_TYPE.contains(node.operation)) {
            return areReal || !isMxnet;
        }
        return areReal
                ? ON_REALS.contains(node.operation)
                : areWhole && !isMxnet && ON_WHOLE_NUMBERS.contains(node.operation);
    }

    /** An engine refuses a number that overflows its operand's type. */
    private static boolean fits(Node operand) {
        double size = operand.scalar == null ? 0 : Math.abs(operand.scalar.doubleValue());
        return size <= (operand.type.isFloating() ? Float.MAX_VALUE : Integer.MAX_VALUE);
    }

    private static Set<String> words(String text) {
        return Set.of(text.split(" "));
    }
}
