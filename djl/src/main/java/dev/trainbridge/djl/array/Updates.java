package dev.trainbridge.djl.array;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.internal.NDArrayEx;
import dev.trainbridge.djl.array.Update.Rule;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/**
 * The part of {@link DjlArrayEx} for the updates of DJL's optimizers, made in place. The inputs are
 * a weight, its gradient and states. A trainer only overhears them, and makes its own on the
 * devices.
 */
public abstract class Updates implements NDArrayEx {
    private static final ThreadLocal<List<Update>> HEARD = new ThreadLocal<>();

    Updates() {}

    /** Returns the updates that some calls of an optimizer ask for, and makes none. */
    public static List<Update> overhear(Runnable calls) {
        List<Update> heard = new ArrayList<>();
        HEARD.set(heard);
        try {
            calls.run();
        } finally {
            HEARD.remove();
        }
        return heard;
    }

    @Override
    public void adadeltaUpdate(
            NDList inputs,
            NDList weights,
            float decay,
            float rescale,
            float clip,
            float rho,
            float epsilon) {
        Rule rule = new Rule("Adadelta", Map.of("rho", rho, "eps", epsilon), decay, clip, true);
        make(
                new Update(rule, 1, null, rescale),
                inputs,
                () -> {
                    NDArray gradient = gradient(inputs, rule, rescale);
                    average(inputs.get(2), gradient.square(), rho);
                    NDArray step =
                            inputs.get(3)
                                    .add(epsilon)
                                    .div(inputs.get(2).add(epsilon))
                                    .sqrt()
                                    .mul(gradient);
                    average(inputs.get(3), step.square(), rho);
                    inputs.head().subi(step);
                });
    }

    @Override
    public void adagradUpdate(
            NDList inputs,
            NDList weights,
            float rate,
            float decay,
            float rescale,
            float clip,
            float epsilon) {
        Rule rule = new Rule("Adagrad", Map.of("eps", epsilon), decay, clip, true);
        make(
                new Update(rule, rate, null, rescale),
                inputs,
                () -> {
                    NDArray gradient = gradient(inputs, rule, rescale);
                    inputs.head()
                            .subi(
                                    gradient.mul(rate)
                                            .div(
                                                    inputs.get(2)
                                                            .addi(gradient.square())
                                                            .add(epsilon)
                                                            .sqrt()));
                });
    }

    @Override
    public void adamUpdate(
            NDList inputs,
            NDList weights,
            float rate,
            float correctedRate,
            float decay,
            float rescale,
            float clip,
            float beta1,
            float beta2,
            float epsilon,
            boolean lazy,
            boolean adamw) {
        Map<String, ?> own = Map.of("beta1", beta1, "beta2", beta2, "eps", epsilon);
        Rule rule = new Rule(adamw ? "AdamW" : "Adam", own, decay, clip, true);
        Double correction = rate == 0 ? null : (double) correctedRate / rate;
        make(
                new Update(rule, rate, correction, rescale),
                inputs,
                () -> {
                    NDArray gradient = gradient(inputs, rule, rescale);
                    average(inputs.get(2), gradient, beta1);
                    average(inputs.get(3), gradient.square(), beta2);
                    NDArray step =
                            inputs.get(2).mul(correctedRate).div(inputs.get(3).sqrt().add(epsilon));
                    inputs.head().subi(adamw ? step.add(inputs.head().mul(rate * decay)) : step);
                });
    }

    @Override
    public void nagUpdate(
            NDList inputs,
            NDList weights,
            float rate,
            float decay,
            float rescale,
            float clip,
            float momentum) {
        Rule rule = new Rule("NAG", Map.of("momentum", momentum), decay, clip, true);
        make(
                new Update(rule, rate, null, rescale),
                inputs,
                () -> {
                    NDArray step = gradient(inputs, rule, rescale).mul(rate);
                    inputs.head()
                            .subi(
                                    momentum == 0
                                            ? step
                                            : step.add(
                                                    inputs.get(2)
                                                            .muli(momentum)
                                                            .addi(step)
                                                            .mul(momentum)));
                });
    }

    @Override
    public void rmspropUpdate(
            NDList inputs,
            NDList weights,
            float rate,
            float decay,
            float rescale,
            float clip,
            float rho,
            float momentum,
            float epsilon,
            boolean centered) {
        Map<String, ?> own =
                Map.of("rho", rho, "momentum", momentum, "eps", epsilon, "centered", centered);
        Rule rule = new Rule("RMSProp", own, decay, clip, true);
        make(
                new Update(rule, rate, null, rescale),
                inputs,
                () -> {
                    NDArray gradient = gradient(inputs, rule, rescale);
                    NDArray spread = average(inputs.get(2), gradient.square(), rho);
                    if (centered) {
                        spread = spread.sub(average(inputs.get(3), gradient, rho).square());
                    }
                    NDArray step = gradient.mul(rate).div(spread.add(epsilon).sqrt());
                    inputs.head().subi(centered ? inputs.get(4).muli(momentum).addi(step) : step);
                });
    }

    @Override
    public void sgdUpdate(
            NDList inputs,
            NDList weights,
            float rate,
            float decay,
            float rescale,
            float clip,
            float momentum,
            boolean lazy) {
        Rule rule = new Rule("SGD", Map.of("momentum", momentum), decay, clip, momentum != 0);
        make(
                new Update(rule, rate, null, rescale),
                inputs,
                () -> {
                    NDArray step = gradient(inputs, rule, rescale).mul(rate);
                    inputs.head()
                            .subi(momentum == 0 ? step : inputs.get(2).muli(momentum).addi(step));
                });
    }

    private static void make(Update update, NDList inputs, Runnable inPlace) {
        List<Update> heard = HEARD.get();
        if (heard != null) {
            heard.add(update);
            return;
        }
        try (NDManager scratch = inputs.getManager().newSubManager()) {
            for (NDArray input : inputs) {
                if (input.getManager() != scratch) { // One that is lent twice is never given back.
                    input.tempAttach(scratch);
                }
            }
            inPlace.run();
        }
    }

    private static NDArray gradient(NDList inputs, Rule rule, float rescale) {
        NDArray scaled = inputs.get(1).mul(rescale);
        NDArray decay = inputs.head().mul(rule.name().equals("AdamW") ? 0 : rule.decay());
        return rule.clipsAfterDecay(((DjlArray) inputs.head()).engine())
                ? clipped(scaled.add(decay), rule.clip())
                : clipped(scaled, rule.clip()).add(decay);
    }

    private static NDArray clipped(NDArray gradient, float bound) {
        return bound > 0 ? gradient.clip(-bound, bound) : gradient;
    }

    private static NDArray average(NDArray state, NDArray next, float kept) {
        return state.muli(kept).addi(next.mul(1 - kept));
    }
}
