package dev.trainbridge.djl;

import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.nn.Parameter;
import ai.djl.training.ParameterStore;
import ai.djl.training.optimizer.Optimizer;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.djl.array.Update;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.fit.LastFit;
import dev.trainbridge.internal.remote.RemoteTrainer.Moments;
import dev.trainbridge.internal.remote.RemoteTrainer.Terms;
import dev.trainbridge.internal.session.Scores;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.internal.session.TrainerSettings;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Function;
import java.util.function.UnaryOperator;

/**
 * A model on a trainer's devices, and its updates. One of DJL's optimizers is only asked for its
 * numbers, which go into one fused step. Any other runs on the host, on checked gradients.
 */
final class Training implements AutoCloseable {
    private static final Terms NO_CHANGE = new Terms(List.of(0f), null, 1);

    final Setup setup;
    final DjlNetwork network;
    final Session session;
    final AtomicReference<LastFit> lastFit = new AtomicReference<>();
    volatile boolean isInUse; // Else it only keeps moments for the next trainer.
    private final Model model;

    private final Schedule schedule; // Null for an optimizer of the user's own.
    private final Set<String> moved = new HashSet<>(); // The parameters that have had a gradient.

    Training(Model model, Setup setup) {
        this.model = model;
        this.setup = setup;
        schedule = Schedule.of(setup.optimizer());
        if (setup.shards()) {
            Sharding.requireSupported(model.getBlock(), setup, schedule != null);
        }
        network = new DjlNetwork(model, this::shelveMoments, setup.shards() ? this::isLive : null);
        Manager owner = ((DjlManager) model.getNDManager()).ours();
        String engine = owner.getEngine().getEngineName();
        TrainerSettings settings =
                new TrainerSettings(
                        engine,
                        setup.devices(),
                        schedule == null ? "SGD" : schedule.rule().name(),
                        schedule == null ? Map.of() : schedule.rule().settings(engine),
                        setup.options(),
                        true);
        session = Faults.asDjls(() -> new Session(network, settings, Scores.none(), owner));
        session.beforeHandOver(this::shelveMoments);
        if (setup.shards()) {
            Sharding.requireRanks(session);
        }
    }

    /** Does something with the session, on the block's present weights. */
    void run(Runnable call) {
        synchronized (session) {
            network.follow();
            if (setup.shards()) { // A rank that saves alone needs the others' shards of them.
                Faults.run(this::fetchMoments);
            }
            Faults.run(call);
        }
    }

    /** Takes on whatever weights the block has now, and puts them on the devices. */
    void load() {
        run(
                () -> {
                    network.walk();
                    session.requireWeights("train");
                });
    }

    /** Records a forward pass, whose rows are shared out. Outside a collector it also runs. */
    NDList pass(NDList data, Function<ParameterStore, NDList> forward) {
        return Across.pass(
                data,
                () -> forward.apply(network.store()),
                block -> run(() -> session.pass(Across.ours(data), block)));
    }

    void export(Path file, NDList example) {
        try (NDManager scratch = model.getNDManager().newSubManager()) {
            UnaryOperator<dev.trainbridge.ndarray.NDList> forward =
                    inputs -> {
                        NDList given = Across.djls(inputs, scratch, scratch.getDevice());
                        return Across.ours(model.getBlock().forward(network.store(), given, false));
                    };
            run(() -> session.storage().export(file, Across.ours(example), forward));
        }
    }

    /** In DJL the moments are the optimizer's, and outlast a trainer and a parameter's array. */
    void shelveMoments() {
        if (holdsMoments()) {
            Map<HostArray, Moments> held = session.storage().moments();
            for (DjlNetwork.Entry weight : network.entries()) {
                if (held.containsKey(weight.array())) {
                    schedule.shelf.moments.putIfAbsent(weight.id(), held.get(weight.array()));
                }
            }
        }
    }

    /** Puts on the devices whatever moments of these weights have been shelved. */
    void fetchMoments() {
        if (schedule.shelf.moments.isEmpty()) {
            return;
        }
        Map<HostArray, Moments> found = new IdentityHashMap<>();
        for (DjlNetwork.Entry weight : network.entries()) {
            Moments moments = schedule.shelf.moments.remove(weight.id());
            if (moments != null
                    && moments.arrays().get(0).shape().size() == weight.array().size()) {
                found.put(weight.array(), moments);
                moved.add(weight.id());
            }
        }
        if (!found.isEmpty()) {
            session.storage().addMoments(found);
        }
    }

    /** Tells whether the devices hold state that the optimizer's next trainer would need. */
    boolean holdsMoments() {
        return schedule != null && schedule.rule().hasMoments() && !moved.isEmpty();
    }

    /** Returns the optimizer's schedule, or throws if a checkpoint cannot hold its state. */
    Schedule requireSchedule() {
        if (schedule == null) {
            throw new UnsupportedOperationException(
                    "A checkpoint cannot hold the state of "
                            + setup.optimizer().getClass().getName()
                            + ". Use one of DJL's own optimizers, or keep only the weights, with"
                            + " Model.save.");
        }
        return schedule;
    }

    void step() {
        run(
                () -> {
                    dropFrozenGradients();
                    if (schedule != null && session.hasGradients()) {
                        fetchMoments();
                        session.step(this::terms, false, false, false);
                    } else {
                        stepOnHost();
                    }
                });
    }

    /** Notes that a checkpoint has given every weight its moments, after so many updates. */
    void restored(int updates) {
        List<String> ids = network.entries().stream().map(w -> w.id()).toList();
        requireSchedule().restore(ids, updates);
        moved.addAll(ids);
    }

    @Override
    public void close() {
        Faults.run(session::close);
    }

    private boolean isLive() {
        return isInUse && session.isOpen();
    }

    private Terms terms(List<HostArray> arrays) {
        Map<HostArray, Float> rates = new IdentityHashMap<>();
        List<DjlNetwork.Entry> learning = learning();
        if (learning.isEmpty()) {
            return NO_CHANGE;
        }
        List<String> ids = learning.stream().map(weight -> weight.id()).toList();
        List<Update> updates = schedule.next(ids);
        Update.Rule rule = schedule.rule();
        Double correction = null;
        for (int i = 0; i < ids.size(); i++) {
            Update update = updates.get(i);
            HostArray array = learning.get(i).array();
            rates.put(array, update.rate());
            correction = update.correction() == null ? correction : update.correction();
            if (!array.gradient().isAbsent()) {
                moved.add(ids.get(i));
            } else if (rule.decay() != 0 || rule.hasMoments() && moved.contains(ids.get(i))) {
                array.gradient().addZeros(); // DJL moves a weight that the loss has not reached.
            }
        }
        Update last = updates.get(ids.size() - 1);
        float usual = last.rate();
        boolean alike = rates.values().stream().allMatch(rate -> rate == usual);
        return new Terms(
                alike
                        ? List.of(usual)
                        : arrays.stream().map(array -> rates.getOrDefault(array, usual)).toList(),
                correction,
                last.rescale());
    }

    /** A step at a rate of zero makes the check, and throws if there is nothing to check. */
    private void stepOnHost() {
        List<DjlNetwork.Entry> learning = session.hasGradients() ? learning() : List.of();
        List<NDArray> gradients = new ArrayList<>();
        try {
            for (DjlNetwork.Entry weight : learning) {
                try (NDArray gradient = weight.parameter().getArray().getGradient()) {
                    gradients.add(gradient.duplicate());
                }
            }
            int skipped = session.skippedSteps();
            double norm = session.step(arrays -> NO_CHANGE, false, false, false).gradientNorm();
            if (setup.options().get("clip_norm") instanceof Float most && norm > most) {
                gradients.forEach(gradient -> gradient.muli(most / norm));
            }
            Optimizer optimizer = setup.optimizer();
            for (int i = 0; i < learning.size() && session.skippedSteps() == skipped; i++) {
                Parameter parameter = learning.get(i).parameter();
                optimizer.update(parameter.getId(), parameter.getArray(), gradients.get(i));
            }
        } finally {
            gradients.forEach(NDArray::close);
        }
    }

    private List<DjlNetwork.Entry> learning() {
        return network.entries().stream()
                .filter(
                        weight ->
                                weight.array().hasGradient()
                                        && weight.parameter().requiresGradient())
                .toList();
    }

    /** A program may have asked for the gradient of a frozen parameter's array. */
    private void dropFrozenGradients() {
        for (DjlNetwork.Entry weight : network.entries()) {
            if (weight.array().hasGradient() && !weight.parameter().requiresGradient()) {
                session.bringGradients();
                weight.array().gradient().clear();
            }
        }
    }
}
