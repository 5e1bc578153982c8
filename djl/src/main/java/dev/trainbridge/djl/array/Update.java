package dev.trainbridge.djl.array;

import java.util.HashMap;
import java.util.Map;

/**
 * What one of DJL's optimizers asks for one weight.
 *
 * @param correction Adam's rate with its bias corrections over the one without, or null
 */
public record Update(Rule rule, float rate, Double correction, float rescale) {
    /**
     * The part that is the same on every step.
     *
     * @param name the optimizer's, in Python
     * @param own the keyword arguments that not all optimizers have
     * @param clip the bound on a gradient's elements, if it is above 0
     */
    public record Rule(
            String name, Map<String, ?> own, float decay, float clip, boolean hasMoments) {
        /** Tells whether the clip also bounds the decay, as in two of MXNet's kernels. */
        boolean clipsAfterDecay(String engine) {
            return engine.equals("MXNet") && (name.equals("Adam") || name.equals("RMSProp"));
        }

        /** Returns all the keyword arguments. */
        public Map<String, Object> settings(String engine) {
            Map<String, Object> settings = new HashMap<>(own);
            settings.put("weight_decay", decay);
            settings.put("clip", clip > 0 ? clip : null);
            settings.put("clips_after_decay", clipsAfterDecay(engine));
            return settings;
        }
    }
}
