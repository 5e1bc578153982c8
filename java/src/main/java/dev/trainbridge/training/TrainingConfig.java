package dev.trainbridge.training;

import dev.trainbridge.Device;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.initializer.Initializer;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.util.PairList;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.function.Predicate;

/** All that a {@link Trainer} needs besides its model. */
public interface TrainingConfig {
    Device[] getDevices();

    PairList<Initializer, Predicate<Parameter>> getInitializers();

    Optimizer getOptimizer();

    Loss getLossFunction();

    ExecutorService getExecutorService();

    List<Evaluator> getEvaluators();

    List<TrainingListener> getTrainingListeners();
}
