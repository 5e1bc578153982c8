package dev.trainbridge.internal.training;

import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Reply;
import java.util.Arrays;
import java.util.Collections;
import java.util.Map;

/** This process's place in a job, such as torchrun starts. A lone process is rank 0 of 1. */
public record Ranks(long handle, int rank, int size) {
    private static final int LEAST_ROWS = 2; // Batch statistics need them.

    /** Joins the other ranks, if there are any. Without a timeout it stays alone. */
    static Ranks join(Object timeoutSeconds) {
        Reply reply = Bridge.call("join", Collections.singletonMap("timeout", timeoutSeconds));
        return new Ranks(
                reply.number("handle"), (int) reply.number("rank"), (int) reply.number("size"));
    }

    /** Tells whether the environment makes this process a rank other than the first. */
    public static boolean isFollower() {
        return System.getenv("MASTER_ADDR") != null
                && !System.getenv().getOrDefault("RANK", "0").equals("0");
    }

    /** Returns a seed that is the same on every rank. */
    public long commonSeed() {
        long own = Randomness.stream().nextLong();
        return size == 1
                ? own
                : Bridge.call("from_first", Map.of("handle", handle, "value", own)).number("value");
    }

    /** Returns this rank's part of a batch that all have. It may be empty. */
    public long[] ownPart(long[] indices) {
        int parts = Math.max(1, Math.min(size, indices.length / LEAST_ROWS));
        return rank >= parts
                ? new long[0]
                : Arrays.copyOfRange(
                        indices,
                        (int) ((long) indices.length * rank / parts),
                        (int) ((indices.length * (rank + 1L)) / parts));
    }
}
