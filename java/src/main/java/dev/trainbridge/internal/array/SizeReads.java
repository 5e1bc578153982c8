package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import java.lang.StackWalker.StackFrame;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Stream;

/**
 * The sizes that the user's own loop has asked for, in a job. Only that tells a count of the rows
 * from a constant which equals it. Each look at the stack takes time, so they are few.
 */
public final class SizeReads {
    private static final int MOST_LOOKS = 20_000;
    private static final StackWalker STACK =
            StackWalker.getInstance(StackWalker.Option.RETAIN_CLASS_REFERENCE);
    private static final Set<String> ASKING = Set.of("size", "get", "head");
    private static final Set<Long> SIZES = ConcurrentHashMap.newKeySet();
    private static final AtomicInteger LOOKS_LEFT = new AtomicInteger();

    private SizeReads() {}

    /** Forgets the sizes, and watches for a while. */
    public static void watch() {
        SIZES.clear();
        LOOKS_LEFT.set(MOST_LOOKS);
    }

    /** Is told of the length of a first axis, or of a whole array, by the method that gives it. */
    public static long note(long size) {
        if (LOOKS_LEFT.get() > 0 && !SIZES.contains(size)) {
            Recording recording = Recording.current();
            if (recording == null || !recording.isInBatch()) {
                LOOKS_LEFT.decrementAndGet();
                if (STACK.walk(SizeReads::isUsers)) {
                    SIZES.add(size);
                }
            }
        }
        return size;
    }

    /** Tells whether a number of elements may come of a count of these rows. */
    public static boolean mayHaveGiven(long elements, long rows) {
        return LOOKS_LEFT.get() <= 0
                || SIZES.stream().anyMatch(n -> n > 0 && n % rows == 0 && elements % n == 0);
    }

    /** A class with no loader is the JDK's, such as a stream of ours. */
    private static boolean isUsers(Stream<StackFrame> frames) {
        return frames.skip(2)
                .dropWhile(SizeReads::passesItOn)
                .limit(1)
                .map(StackFrame::getDeclaringClass)
                .anyMatch(kind -> !isOurs(kind) && kind.getClassLoader() != null);
    }

    private static boolean isOurs(Class<?> kind) {
        return kind.getName().startsWith("dev.trainbridge.")
                && kind.getProtectionDomain() == SizeReads.class.getProtectionDomain();
    }

    private static boolean passesItOn(StackFrame frame) {
        Class<?> kind = frame.getDeclaringClass();
        return (kind == Shape.class || kind == NDArray.class)
                && ASKING.contains(frame.getMethodName());
    }
}
