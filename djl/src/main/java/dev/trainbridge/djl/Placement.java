package dev.trainbridge.djl;

import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.nn.Block;
import ai.djl.training.ParameterStore;
import dev.trainbridge.Model;
import dev.trainbridge.internal.training.Session;
import java.util.function.Function;
import java.util.function.Supplier;

/** A block's weights on devices. Calls from several threads take turns. */
final class Placement implements AutoCloseable {
    final Mirror mirror;
    final Session session;
    private final Model model;

    Placement(Supplier<Block> block, NDManager manager, Function<Model, Session> opening) {
        mirror = new Mirror(block, manager);
        model = Faults.asDjls(() -> Model.newInstance(manager.getName()));
        model.setBlock(mirror);
        session = Faults.asDjls(() -> opening.apply(model));
    }

    /** Takes on whatever weights the block has now, and puts them on the devices. */
    void load() {
        run(
                () -> {
                    mirror.walk();
                    session.initialize();
                });
    }

    /** Records a forward pass, whose rows are shared out. Outside a collector it also runs. */
    NDList pass(NDList data, Function<ParameterStore, NDList> forward) {
        return Across.pass(
                data,
                () -> forward.apply(mirror.store()),
                block -> run(() -> session.pass(Across.ours(data), block)));
    }

    /** Does something with the session, on the block's present weights. */
    void run(Runnable call) {
        synchronized (session) {
            mirror.follow();
            Faults.run(call);
        }
    }

    @Override
    public void close() {
        try (model) {
            Faults.run(session::close);
        }
    }
}
