package dev.trainbridge.djl;

import static ai.djl.training.listener.EvaluatorTrainingListener.TRAIN_EPOCH;
import static ai.djl.training.listener.EvaluatorTrainingListener.VALIDATE_EPOCH;

import ai.djl.training.Trainer;
import ai.djl.training.loss.AbstractCompositeLoss;
import ai.djl.training.loss.Loss;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import java.util.stream.Stream;

/** The terms of a composite loss. DJL adds each one up, and reports only their sum. */
final class LossTerms {
    private LossTerms() {}

    /** Returns the epoch's results so far. A name that is taken gets a number, from 2 on. */
    static Map<String, Float> of(Trainer trainer) {
        Set<String> taken = new HashSet<>(Set.of("loss"));
        trainer.getEvaluators().forEach(evaluator -> taken.add(evaluator.getName()));
        Map<String, Float> results = new HashMap<>();
        for (Loss term : termsOf(trainer.getLoss()).toList()) {
            if (!trainer.getEvaluators().contains(term)) {
                String name = term.getName();
                for (int number = 2; !taken.add(name); number++) {
                    name = term.getName() + "_" + number;
                }
                results.put("train_" + name, term.getAccumulator(TRAIN_EPOCH));
                results.put("validate_" + name, term.getAccumulator(VALIDATE_EPOCH));
            }
        }
        return results;
    }

    private static Stream<Loss> termsOf(Loss loss) {
        return loss instanceof AbstractCompositeLoss composite
                ? composite.getComponents().stream()
                        .flatMap(term -> Stream.concat(Stream.of(term), termsOf(term)))
                : Stream.empty();
    }
}
