package dev.trainbridge.internal.array;

import java.util.SplittableRandom;

/** The one source of this JVM's random streams. Thread-safe. */
public final class Randomness {
    private static SplittableRandom source = new SplittableRandom();

    private Randomness() {}

    /** Restarts the source. */
    public static synchronized void seed(long seed) {
        source = new SplittableRandom(seed);
    }

    /** Returns a new stream, for one thread's use. */
    public static synchronized SplittableRandom stream() {
        return source.split();
    }

    /** Returns 0 to {@code size - 1} in an order where every order is equally likely. */
    public static int[] permutation(int size) {
        SplittableRandom random = stream();
        int[] order = new int[size];
        for (int i = 0; i < size; i++) {
            int other = random.nextInt(i + 1);
            order[i] = order[other];
            order[other] = i;
        }
        return order;
    }
}
