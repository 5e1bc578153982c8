package dev.trainbridge.internal.array;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.EngineException;
import java.util.ArrayDeque;
import java.util.HashSet;
import java.util.List;
import java.util.Queue;
import java.util.Set;

/**
 * The end of a recording. Once it has closed it is parked, and its values can still be had. It
 * retires when its devices next run for another. Its {@link KeptArrays} are then rescued, and the
 * others lose their values.
 */
public final class Retirement {
    private static final ThreadLocal<Queue<Recording>> PARKED_ON_HOST =
            ThreadLocal.withInitial(ArrayDeque::new);

    private Retirement() {}

    /** Retires the recordings in a queue. */
    public static void retireAll(Queue<Recording> parked) {
        for (Recording next = parked.poll(); next != null; next = parked.poll()) {
            retire(next);
        }
    }

    /** Retires this thread's last recording that needed no trainer, which frees what it holds. */
    static void retireOwn() {
        retireAll(PARKED_ON_HOST.get());
        PARKED_ON_HOST.remove();
    }

    /** Parks it with the trainers that ran it, else in the given queue, else with this thread. */
    static void park(Recording recording, Queue<Recording> parking) {
        Set<Executor> executors = new HashSet<>();
        synchronized (recording) {
            recording.runs.forEach(run -> executors.add(run.executor()));
        }
        if (recording.purpose == Recording.Purpose.BRIEF || recording.onlyLooks()) {
            recording.release();
        } else if (executors.isEmpty()) {
            Queue<Recording> queue = parking == null ? PARKED_ON_HOST.get() : parking;
            retireAll(queue);
            queue.add(recording);
        } else {
            executors.forEach(executor -> executor.parked().add(recording));
        }
    }

    /** Nobody has asked for these yet. Whoever reads one that cannot be had is told so then. */
    static void rescue(Recording recording, List<Node> wanted) {
        try {
            List<Node> ofCards =
                    wanted.stream().filter(node -> node.gpu >= 0 && node.canStayOnCard()).toList();
            if (!ofCards.isEmpty()) {
                recording.leaveOnCard(ofCards);
            }
            recording.settle(wanted.stream().filter(node -> !node.isResident()).toList());
        } catch (DataException | EngineException | IllegalStateException e) {
            if (wanted.size() > 1 && !(e instanceof EngineException)) {
                wanted.forEach(node -> rescue(recording, List.of(node)));
            }
        }
    }

    private static void retire(Recording recording) {
        synchronized (recording) {
            try {
                recording.kept.keepSingleNumbers();
                rescue(recording, recording.kept.pendingNodes());
            } finally {
                recording.release();
            }
        }
    }
}
