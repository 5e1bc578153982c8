package dev.trainbridge.inference;

import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.internal.Structure;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.session.Inference;
import dev.trainbridge.internal.session.Session;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.nn.Block;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.translate.Batchifier;
import dev.trainbridge.translate.TranslateException;
import dev.trainbridge.translate.Translator;
import dev.trainbridge.translate.TranslatorContext;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;

/**
 * Runs a model in inference mode, on its latest weights. Calls of one predictor take turns, and
 * those of several run at once.
 */
public class Predictor<I, O> implements AutoCloseable {
    private final Model model;
    private final Translator<I, O> translator;
    private final Manager manager;
    private final Place place;
    private final Inference inference = new Inference();
    private long initializedAt;
    private boolean prepared;

    /** Makes a predictor. All those of one model share its weights on the device. */
    public Predictor(Model model, Translator<I, O> translator, Device device, boolean copy) {
        this.model = model;
        this.translator = translator;
        String engine = model.getNDManager().getEngine().getEngineName();
        place = new Place(engine, device.isGpu() ? device.getDeviceId() : -1).checked();
        manager = (Manager) model.getNDManager().newSubManager();
        manager.own(inference);
    }

    public O predict(I input) throws TranslateException {
        return batchPredict(Collections.singletonList(input)).get(0);
    }

    /** Returns an output for each input. Arrays that are themselves the output outlive the call. */
    public synchronized List<O> batchPredict(List<I> inputs) throws TranslateException {
        try (NDManager scratch = manager.newSubManager()) {
            TranslatorContext context = new Context(scratch);
            if (!prepared) {
                translator.prepare(context);
                prepared = true;
            }
            List<O> outputs = new ArrayList<>();
            Batchifier batchifier = translator.getBatchifier();
            if (batchifier == null || inputs.isEmpty()) {
                for (I input : inputs) {
                    outputs.add(
                            finish(
                                    context,
                                    forward(translator.processInput(context, input), scratch)));
                }
                return outputs;
            }
            List<NDList> rows = new ArrayList<>();
            for (I input : inputs) {
                rows.add(translator.processInput(context, input));
            }
            NDList batch = batchifier.batchify(rows.toArray(NDList[]::new));
            batch.attach(scratch);
            for (NDList row : batchifier.unbatchify(forward(batch, scratch))) {
                outputs.add(finish(context, row));
            }
            return outputs;
        } catch (TranslateException e) {
            throw e;
        } catch (Exception e) {
            throw new TranslateException(e);
        }
    }

    @Override
    public void close() {
        manager.close();
    }

    private NDList forward(NDList data, NDManager owner) {
        Session.requireData(data);
        Block block = model.getBlock();
        long version = Structure.version();
        if (initializedAt != version && !block.isInitialized()) {
            throw new IllegalStateException(
                    "The model has no weights to predict with. Train it, or initialize its block.");
        }
        initializedAt = version;
        Supplier<NDList> pass =
                () ->
                        block.forward(
                                new ParameterStore(model.getNDManager(), false),
                                new NDList(data),
                                false);
        NDList outputs;
        if (Recording.isDifferentiating()
                && data.stream().anyMatch(Recording.current()::needsGradient)) {
            Recording.current().markRows(data);
            outputs = pass.get();
        } else { // Copies, since a block may return its input or a weight.
            outputs =
                    inference.run(
                            place,
                            data,
                            () -> new NDList(pass.get().stream().map(NDArray::duplicate).toList()));
        }
        outputs.forEach(output -> HostArray.of(output).moveTo(owner));
        return outputs;
    }

    private O finish(TranslatorContext context, NDList arrays) throws Exception {
        O output = translator.processOutput(context, arrays);
        if (output instanceof NDList list) {
            list.detach();
        } else if (output instanceof NDArray array) {
            array.detach();
        }
        return output;
    }

    private final class Context implements TranslatorContext {
        private final NDManager scratch;
        private final Map<String, Object> attachments = new HashMap<>();

        Context(NDManager scratch) {
            this.scratch = scratch;
        }

        @Override
        public Model getModel() {
            return model;
        }

        @Override
        public Block getBlock() {
            return model.getBlock();
        }

        @Override
        public NDManager getNDManager() {
            return scratch;
        }

        @Override
        public NDManager getPredictorManager() {
            return manager;
        }

        @Override
        public Object getAttachment(String key) {
            return attachments.get(key);
        }

        @Override
        public void setAttachment(String key, Object value) {
            attachments.put(key, value);
        }
    }
}
