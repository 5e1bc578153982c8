package dev.trainbridge.internal.ops;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Arrays;
import java.util.SplittableRandom;
import java.util.stream.DoubleStream;

/** Draws that are made on the host, from streams that follow the seed. They have no gradients. */
public final class Sampling {
    private Sampling() {}

    /** Draws normal values, again and again until they lie within two deviations. */
    public static NDArray truncatedNormal(
            NDManager manager, double mean, double deviation, Shape shape, DataType type) {
        SplittableRandom random = Randomness.stream();
        return Creation.computed(
                manager,
                shape,
                type,
                i -> {
                    double drawn = random.nextGaussian();
                    while (Math.abs(drawn) > 2) {
                        drawn = random.nextGaussian();
                    }
                    return mean + deviation * drawn;
                });
    }

    /** Counts the outcomes of some trials. The last outcome has the probability that is left. */
    public static NDArray multinomial(
            NDManager manager, int trials, NDArray probabilities, Shape repeats) {
        double[] bounds = Values.doubles(probabilities);
        Settings.check(
                bounds.length > 0
                        && DoubleStream.of(bounds).allMatch(p -> p >= 0)
                        && DoubleStream.of(bounds).limit(bounds.length - 1).sum() < 1 + 1e-5,
                "The probabilities must be at least 0, and add up to at most 1.");
        Arrays.parallelPrefix(bounds, Double::sum);
        SplittableRandom random = Randomness.stream();
        long[] counts = new long[Math.toIntExact(repeats.size() * bounds.length)];
        for (long trial = 0; trial < repeats.size() * trials; trial++) {
            double drawn = random.nextDouble();
            int outcome = 0;
            while (outcome < bounds.length - 1 && drawn >= bounds[outcome]) {
                outcome++;
            }
            counts[(int) (trial / trials) * bounds.length + outcome]++;
        }
        return manager.create(counts, repeats.add(bounds.length));
    }

    /** Draws an array of a shape for each mean. */
    public static NDArray poisson(NDManager manager, NDArray means, Shape each) {
        double[] rates = parameters(means, "A Poisson distribution's mean");
        SplittableRandom random = Randomness.stream();
        int count = (int) each.size();
        return Creation.computed(
                manager,
                means.getShape().addAll(each),
                DataType.FLOAT32,
                i -> poisson(random, rates[i / count]));
    }

    /** Draws an array of a shape for each form and scale. */
    public static NDArray gamma(NDManager manager, NDArray forms, NDArray scales, Shape each) {
        double[] alphas = parameters(forms, "A gamma distribution's alpha");
        double[] betas =
                parameters(scales.broadcast(forms.getShape()), "A gamma distribution's beta");
        SplittableRandom random = Randomness.stream();
        int count = (int) each.size();
        return Creation.computed(
                manager,
                forms.getShape().addAll(each),
                DataType.FLOAT32,
                i -> gamma(random, alphas[i / count]) * betas[i / count]);
    }

    private static double[] parameters(NDArray array, String name) {
        double[] values = Values.doubles(array);
        Settings.check(
                DoubleStream.of(values).allMatch(value -> value >= 0 && Double.isFinite(value)),
                name + " must be finite and at least 0.");
        return values;
    }

    /** Counts the events in a time. While many surely fit, one gamma draw leaps over them. */
    private static double poisson(SplittableRandom random, double time) {
        double events = 0;
        while (time > 200) {
            double leap = Math.floor(time - 12 * Math.sqrt(time));
            time -= gamma(random, leap);
            events += leap;
        }
        for (time -= random.nextExponential(); time > 0; time -= random.nextExponential()) {
            events++;
        }
        return events;
    }

    /** Marsaglia and Tsang's method. */
    private static double gamma(SplittableRandom random, double alpha) {
        if (alpha < 1) {
            return gamma(random, alpha + 1) * Math.pow(random.nextDouble(), 1 / alpha);
        }
        double shifted = alpha - 1.0 / 3;
        while (true) {
            double normal = random.nextGaussian();
            double cube = Math.pow(1 + normal / Math.sqrt(9 * shifted), 3);
            if (cube > 0
                    && -random.nextExponential()
                            < normal * normal / 2 + shifted * (1 - cube + Math.log(cube))) {
                return shifted * cube;
            }
        }
    }
}
