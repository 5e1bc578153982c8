package dev.trainbridge.djl;

import ai.djl.Device;
import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.nn.Parameter;
import ai.djl.training.ParameterStore;
import ai.djl.translate.TranslateException;
import ai.djl.translate.Translator;
import ai.djl.translate.TranslatorContext;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.remote.Place;
import dev.trainbridge.internal.session.Inference;

/** A predictor. It takes the model's own arrays for weights, on any device. */
final class DjlPredictor<I, O> extends Predictor<I, O> {
    private final Inference inference;
    private final Place place;

    DjlPredictor(DjlModel model, Translator<I, O> translator, Device device, Inference inference) {
        super(model, translator, device, false);
        this.inference = inference;
        place = ((DjlManager) manager).placeOf(device);
        parameterStore = new SharedWeights(manager);
    }

    @Override
    protected NDList predictInternal(TranslatorContext context, NDList inputs)
            throws TranslateException {
        // Inside another model's block, it is a part of that model's pass.
        if (inputs.isEmpty() || Recording.current() != null) {
            return super.predictInternal(context, inputs);
        }
        return Faults.asDjls(
                () ->
                        Across.pass(
                                inputs,
                                () -> block.forward(parameterStore, inputs, false),
                                forward -> inference.run(place, Across.ours(inputs), forward)));
    }

    private static final class SharedWeights extends ParameterStore {
        SharedWeights(NDManager manager) {
            super(manager, false);
        }

        @Override
        public NDArray getValue(Parameter parameter, Device device, boolean training) {
            if (parameter == null) {
                return null;
            }
            DjlNetwork.adopt(parameter);
            return parameter.getArray();
        }
    }
}
