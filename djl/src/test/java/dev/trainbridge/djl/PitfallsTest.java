package dev.trainbridge.djl;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.evaluator.BinaryAccuracy;
import ai.djl.training.evaluator.Evaluator;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.loss.IndexLoss;
import ai.djl.training.loss.Loss;
import ai.djl.training.loss.SimpleCompositeLoss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import java.util.ArrayList;
import java.util.List;
import java.util.function.UnaryOperator;
import java.util.logging.Logger;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** Formulas of DJL's own that would go wrong in silence. */
class PitfallsTest {
    private static final Logger LOG = Logger.getLogger("dev.trainbridge");
    private static final Loss AS_IN_DJL = Loss.sigmoidBinaryCrossEntropyLoss("bce", 1, true);
    private static final Loss NEGATED = Loss.sigmoidBinaryCrossEntropyLoss("bce", -1, true);

    private final Model model = Model.newInstance("tested", Trainbridge.ENGINE_NAME);
    private final NDArray x = model.getNDManager().linspace(-1f, 1f, 8).reshape(8, 1);
    private final NDArray y = x.sign().maximum(0);

    @AfterEach
    void close() {
        model.close();
        LOG.setFilter(null);
    }

    @Test
    void theCrossEntropyOfASigmoidIsRefusedAndItsRemedyLearns() throws Exception {
        Loss nested = new SimpleCompositeLoss().addLoss(NEGATED).addLoss(Loss.l2Loss());
        assertEquals(1, fit(nested, new BinaryAccuracy("score", 0.5f)));
        Loss wrapped =
                new SimpleCompositeLoss()
                        .addLoss(Loss.l2Loss())
                        .addLoss(new IndexLoss(AS_IN_DJL, 0));
        for (Loss loss : List.of(AS_IN_DJL, wrapped)) {
            Exception refusal =
                    assertThrows(IllegalArgumentException.class, () -> fit(loss, new Accuracy()));
            assertTrue(refusal.getMessage().contains("wrong sign"), refusal.getMessage());
        }
    }

    @Test
    void aLoopByHandIsRefusedOnlyIfItLeavesTheSignWrong() {
        assertThrows(IllegalArgumentException.class, () -> gradientOf(loss -> loss.div(2).add(1)));
        assertTrue(gradientOf(NDArray::neg) < 0);
        assertTrue(gradientOf(loss -> loss.mul(0).sub(loss)) < 0);
    }

    @Test
    void eachTrainerSaysOnceThatAnAccuracyOfOneLogitMeansNothing() throws Exception {
        List<String> warnings = new ArrayList<>();
        LOG.setFilter(record -> !warnings.add(record.getMessage()));
        fit(NEGATED, new Accuracy("score"));
        fit(NEGATED, new BinaryAccuracy("score", 0.5f));
        assertEquals(0, x.argMax(1).sum().getLong());
        fit(NEGATED, new Accuracy("score"));
        assertEquals(2, warnings.size(), warnings::toString);
        assertTrue(warnings.get(1).contains("BinaryAccuracy"));
    }

    private float gradientOf(UnaryOperator<NDArray> objective) {
        NDArray slope = model.getNDManager().create(0f);
        slope.setRequiresGradient(true);
        try (GradientCollector collector = x.getManager().getEngine().newGradientCollector()) {
            NDList chances = new NDList(Activation.sigmoid(x.mul(slope)));
            collector.backward(objective.apply(AS_IN_DJL.evaluate(new NDList(y), chances)));
        }
        return slope.getGradient().getFloat();
    }

    private float fit(Loss loss, Evaluator score) throws Exception {
        model.setBlock(
                new SequentialBlock()
                        .add(Linear.builder().setUnits(1).optBias(false).build())
                        .add(Activation::sigmoid));
        Optimizer sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(10)).build();
        DefaultTrainingConfig config =
                new DefaultTrainingConfig(loss)
                        .optOptimizer(sgd)
                        .addEvaluator(score)
                        .addTrainingListeners(TrainingListener.Defaults.basic());
        try (Trainer trainer = model.newTrainer(config)) {
            trainer.initialize(new Shape(1, 1));
            var data = new ArrayDataset.Builder().setData(x).optLabels(y).setSampling(8, false);
            EasyTrain.fit(trainer, 5, data.build(), null);
            return trainer.getTrainingResult().getTrainEvaluation("score");
        }
    }
}
