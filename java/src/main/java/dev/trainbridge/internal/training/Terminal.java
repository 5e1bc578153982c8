package dev.trainbridge.internal.training;

import java.io.Console;

/** Whether anyone watches standard output as it is written. */
public final class Terminal {
    /** True where a line can be redrawn. */
    public static final boolean PRESENT = detect();

    private Terminal() {}

    private static boolean detect() {
        Console console = System.console();
        try {
            // From Java 22 there may be a console without a terminal.
            return console != null
                    && (boolean) Console.class.getMethod("isTerminal").invoke(console);
        } catch (ReflectiveOperationException e) {
            return true;
        }
    }
}
