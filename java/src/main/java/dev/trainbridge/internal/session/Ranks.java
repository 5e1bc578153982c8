package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.remote.RemoteWorld;
import java.util.Arrays;
import java.util.Map;
import java.util.stream.Stream;

/** This process's place in a job, such as torchrun starts. A lone process is rank 0 of 1. */
public record Ranks(RemoteWorld world) {
    private static final int LEAST_ROWS = 2; // Batch statistics need them.

    public int rank() {
        return world.rank();
    }

    public int size() {
        return world.size();
    }

    /** Tells whether the environment makes this process a rank other than the first. */
    public static boolean isFollower() {
        Map<String, String> variables = System.getenv();
        return variables.containsKey("MASTER_ADDR")
                && !"1".equals(variables.get("WORLD_SIZE"))
                && Stream.of("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
                        .filter(variables::containsKey)
                        .limit(1)
                        .anyMatch(name -> !variables.get(name).equals("0"));
    }

    /** Returns a seed that is the same on every rank. */
    public long commonSeed() {
        long own = Randomness.stream().nextLong();
        return size() == 1 ? own : world.fromFirst(own);
    }

    /**
     * Returns this rank's part of a batch that all have, cut as Python cuts one. It may be empty.
     */
    public long[] ownPart(long[] indices) {
        int parts = Math.max(1, Math.min(size(), indices.length / LEAST_ROWS));
        int least = indices.length / parts;
        int longer = indices.length % parts;
        int start = rank() * least + Math.min(rank(), longer);
        return rank() >= parts
                ? new long[0]
                : Arrays.copyOfRange(indices, start, start + least + (rank() < longer ? 1 : 0));
    }
}
