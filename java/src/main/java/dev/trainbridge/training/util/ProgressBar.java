package dev.trainbridge.training.util;

import dev.trainbridge.internal.training.Terminal;
import dev.trainbridge.util.Progress;
import java.util.Locale;
import java.util.Objects;

/** A bar on standard output. Without a terminal it prints only its final state. Not thread-safe. */
public final class ProgressBar implements Progress {
    private static final int WIDTH = 24;

    private String label = "";
    private String note = "";
    private long max = 1;
    private long progress;
    private boolean ended;

    public ProgressBar() {}

    public ProgressBar(String message, long max) {
        reset(message, max);
    }

    @Override
    public void reset(String message, long max, String trailingMessage) {
        label = message;
        note = Objects.toString(trailingMessage, "");
        this.max = Math.max(max, 1);
        progress = 0;
        ended = false;
    }

    @Override
    public void start(long initialProgress) {
        update(initialProgress);
    }

    @Override
    public void end() {
        update(max);
    }

    @Override
    public void increment(long increment) {
        update(progress + increment);
    }

    @Override
    public void update(long progress, String additionalMessage) {
        if (ended) {
            return;
        }
        this.progress = Math.max(0, Math.min(progress, max));
        note = Objects.toString(additionalMessage, note);
        ended = this.progress == max;
        int filled = (int) (WIDTH * this.progress / max);
        String line =
                String.format(
                        Locale.ROOT,
                        "%s %3d%% |%s%s| %s",
                        label,
                        100 * this.progress / max,
                        "#".repeat(filled),
                        " ".repeat(WIDTH - filled),
                        note);
        if (Terminal.PRESENT) {
            System.out.print("\r" + line + "\033[K" + (ended ? System.lineSeparator() : ""));
            System.out.flush();
        } else if (ended) {
            System.out.println(line);
        }
    }
}
