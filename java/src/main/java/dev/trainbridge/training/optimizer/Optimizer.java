package dev.trainbridge.training.optimizer;

import dev.trainbridge.internal.training.Access;
import dev.trainbridge.internal.training.UpdateRule;
import dev.trainbridge.training.tracker.ParameterTracker;
import java.util.HashMap;
import java.util.Map;

/**
 * How gradients change weights, by DJL's formulas. Each gradient element is clipped first, and
 * decay comes after. An optimizer is an immutable description: each trainer keeps its own state.
 */
public abstract class Optimizer {
    static {
        Access.RULE.grant(optimizer -> optimizer.rule);
    }

    private final UpdateRule rule;

    Optimizer(OptimizerBuilder<?> builder, String name, ParameterTracker rate, Map<String, ?> own) {
        Map<String, Object> settings = new HashMap<>(own);
        settings.put("weight_decay", builder.weightDecay);
        settings.put("clip", builder.clip < 0 ? null : builder.clip);
        rule = new UpdateRule(name, settings, rate);
    }

    public static Sgd.Builder sgd() {
        return new Sgd.Builder();
    }

    public static Adam.Builder adam() {
        return Adam.builder();
    }

    public static AdamW.Builder adamW() {
        return AdamW.builder();
    }

    public static Nag.Builder nag() {
        return new Nag.Builder();
    }

    public static RmsProp.Builder rmsprop() {
        return RmsProp.builder();
    }

    public static Adagrad.Builder adagrad() {
        return Adagrad.builder();
    }

    public static Adadelta.Builder adadelta() {
        return new Adadelta.Builder();
    }

    /** The settings that all optimizers have. */
    public abstract static class OptimizerBuilder<T extends OptimizerBuilder<T>> {
        private float weightDecay;
        private float clip = -1;

        OptimizerBuilder(float weightDecay) {
            this.weightDecay = weightDecay;
        }

        /** Sets the decay, which applies to biases too. */
        public T optWeightDecays(float weightDecays) {
            weightDecay = weightDecays;
            return self();
        }

        /** Clips each gradient element to within this bound. A negative one means no clipping. */
        public T optClipGrad(float clipGrad) {
            clip = clipGrad;
            return self();
        }

        protected abstract T self();
    }
}
