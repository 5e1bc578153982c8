package dev.trainbridge.inference;

import static dev.trainbridge.Rig.assertRefused;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.OnBothEngines;
import dev.trainbridge.Rig;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.translate.NoopTranslator;
import dev.trainbridge.translate.TranslateException;
import dev.trainbridge.translate.Translator;
import dev.trainbridge.translate.TranslatorContext;
import java.util.List;

class PredictorTest {
    private static final class Scores implements Translator<float[], float[]> {
        @Override
        public NDList processInput(TranslatorContext ctx, float[] input) {
            return new NDList(ctx.getNDManager().create(input));
        }

        @Override
        public float[] processOutput(TranslatorContext ctx, NDList list) {
            return list.singletonOrThrow().toFloatArray();
        }
    }

    @OnBothEngines
    void aPredictorFollowsTrainingAndOutlivesTheTrainer(String engine) throws Exception {
        try (Rig rig = new Rig(engine, 2);
                Predictor<float[], float[]> predictor = rig.model.newPredictor(new Scores())) {
            List<float[]> rows =
                    List.of(rig.rows(2).get(0).toFloatArray(), rig.rows(2).get(1).toFloatArray());
            float[] expected = null;
            for (int round = 0; round < 2; round++) {
                rig.train(8);
                expected =
                        rig.trainer.evaluate(new NDList(rig.rows(2))).head().get(1).toFloatArray();
                assertArrayEquals(expected, predictor.batchPredict(rows).get(1), 1e-6f);
            }
            rig.trainer.close();
            assertArrayEquals(expected, predictor.predict(rows.get(1)), 1e-6f);
            assertEquals(List.of(), predictor.batchPredict(List.of()));
        }
    }

    @OnBothEngines
    void arraysThatAreTheOutputOutliveTheCall(String engine) throws Exception {
        try (Rig rig = new Rig(engine, 1)) {
            rig.train(4);
            NDList rows = new NDList(rig.rows(5));
            NDList outputs = rig.model.newPredictor(new NoopTranslator()).predict(rows);
            assertTrue(outputs.head().allClose(rig.trainer.evaluate(rows).head()));
        }
    }

    @OnBothEngines
    void mistakesAreNamed(String engine) {
        try (Rig rig = new Rig(engine, 1)) {
            Predictor<float[], float[]> predictor = rig.model.newPredictor(new Scores());
            assertRefused(
                    TranslateException.class, "no weights", () -> predictor.predict(new float[4]));
            rig.train(4);
            assertRefused(
                    TranslateException.class, "(1, 5)", () -> predictor.predict(new float[5]));
            predictor.close();
            assertRefused(
                    TranslateException.class, "closed", () -> predictor.predict(new float[4]));
        }
    }
}
