package dev.trainbridge.internal.params;

import dev.trainbridge.internal.ops.RecurrentOrder;
import java.util.Collection;
import java.util.List;
import java.util.Locale;
import java.util.Map;

/**
 * Who has saved a {@code .params} file. Our mark is in the model's name, which DJL reads and drops.
 * A property would be copied into the files that DJL saves later, on whichever engine.
 */
public final class Provenance {
    private static final String OPTION = "savedBy";

    private Provenance() {}

    /** The file does not say in which order it has its recurrent layers. */
    public static final class AmbiguousException extends Exception {
        private static final long serialVersionUID = 1;

        private AmbiguousException(String parameter) {
            super(
                    "The .params file does not say who saved it, and DJL's engines read stacked"
                            + " recurrent layers, such as that of "
                            + parameter
                            + ", in different orders. Load it with the option Map.of(\""
                            + OPTION
                            + "\", WHO), or Criteria's optOption. WHO is \"PyTorch\" or \"MXNet\""
                            + " for that engine of DJL's, or \"trainbridge\" for an earlier release"
                            + " of ours on either. Once saved again, it needs no option.");
        }
    }

    /** Returns the name for the header of a file. */
    static String marked(String name, RecurrentOrder order) {
        return name + " (saved by trainbridge, in " + order.engine() + "'s order)";
    }

    /**
     * Returns the order of a file with this name in its header. A mark outranks the option.
     *
     * @param parameters the names of the block's
     * @param options those of the load, or null
     */
    public static RecurrentOrder orderOf(
            String name, Collection<String> parameters, Map<String, ?> options)
            throws AmbiguousException {
        RecurrentOrder told = orderIn(options);
        for (RecurrentOrder order : RecurrentOrder.values()) {
            if (name.endsWith(marked("", order))) {
                return order;
            }
        }
        List<List<String>> stacks = RecurrentOrder.stacksAmong(parameters);
        if (told == null && !stacks.isEmpty()) {
            throw new AmbiguousException(stacks.get(0).get(0));
        }
        return told == null ? RecurrentOrder.PYTORCH : told;
    }

    private static RecurrentOrder orderIn(Map<String, ?> options) {
        Object who = options == null ? null : options.get(OPTION);
        if (who == null) {
            return null;
        }
        return switch (who.toString().toLowerCase(Locale.ROOT)) {
            case "pytorch", "trainbridge" -> RecurrentOrder.PYTORCH;
            case "mxnet" -> RecurrentOrder.MXNET;
            default ->
                    throw new IllegalArgumentException(
                            "The option "
                                    + OPTION
                                    + " is \""
                                    + who
                                    + "\". Give \"PyTorch\", \"MXNet\" or \"trainbridge\".");
        };
    }
}
