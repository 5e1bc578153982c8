package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.Trainer;
import ai.djl.training.loss.Loss;
import ai.djl.translate.NoopTranslator;
import java.nio.file.Path;
import java.util.Collections;
import java.util.Map;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** An empty model, and saved scripts that it may load. */
abstract class WithAModel {
    @TempDir static Path scripts;

    final Model model = Model.newInstance("tested");
    final NDManager manager = model.getNDManager();

    @BeforeAll
    static void writeScripts() {
        Trainbridge.fromPython("any_models:scripts", Map.of("folder", scripts.toString()));
    }

    @AfterEach
    void close() {
        model.close();
    }

    Trainer trainer(int devices) {
        Device[] cpus = Collections.nCopies(devices, Device.cpu()).toArray(Device[]::new);
        return model.newTrainer(new DefaultTrainingConfig(Loss.l2Loss()).optDevices(cpus));
    }

    NDList predict(NDArray... inputs) throws Exception {
        try (Predictor<NDList, NDList> predictor = model.newPredictor(new NoopTranslator())) {
            return predictor.predict(new NDList(inputs));
        }
    }

    NDArray ones() {
        return manager.ones(new Shape(1, 4));
    }

    static NDArray named(String name, NDArray array) {
        array.setName(name);
        return array;
    }

    static void assertRefused(String cause, Executable call) {
        String message = assertThrows(Exception.class, call).getMessage();
        assertTrue(message.contains(cause), message);
    }

    float[] gradient() {
        return model.getBlock().getParameters().valueAt(0).getArray().getGradient().toFloatArray();
    }
}
