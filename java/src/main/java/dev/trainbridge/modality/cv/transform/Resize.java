package dev.trainbridge.modality.cv.transform;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.data.Pixels;
import dev.trainbridge.modality.cv.Image;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.translate.Transform;

/** Resamples (height, width, channels) to FLOAT32 of another size, bilinearly by default. */
public class Resize implements Transform {
    private final int width;
    private final int height;
    private final Image.Interpolation interpolation;

    public Resize(int size) {
        this(size, size);
    }

    public Resize(int width, int height) {
        this(width, height, Image.Interpolation.BILINEAR);
    }

    public Resize(int width, int height, Image.Interpolation interpolation) {
        this.width = (int) Settings.positive("the constructor", width);
        this.height = (int) Settings.positive("the constructor", height);
        this.interpolation = interpolation;
    }

    @Override
    public NDArray transform(NDArray array) {
        Shape image = Pixels.imageShape(array, "(height, width, channels)");
        int channels = (int) image.tail();
        float[] tall =
                resample(
                        Values.reals(array),
                        (int) image.get(0),
                        height,
                        (int) image.get(1) * channels);
        float[] resized = resample(tall, (int) image.get(1), width, channels);
        return array.getManager()
                .create(resized, array.getShape().slice(0, -3).add(height, width, channels));
    }

    /** Resamples one axis, each of whose positions holds {@code run} values. */
    private float[] resample(float[] source, int from, int to, int run) {
        float[] target = new float[source.length / from * to];
        for (int line = 0; line < target.length / run; line++) {
            int position = line % to;
            double place =
                    interpolation == Image.Interpolation.NEAREST
                            ? (long) position * from / to
                            : Math.max(0, (position + 0.5) * from / to - 0.5);
            int before = (line / to * from + (int) place) * run;
            int after = (int) place + 1 < from ? before + run : before;
            float share = (float) (place % 1);
            for (int i = 0; i < run; i++) {
                target[line * run + i] =
                        source[before + i] + share * (source[after + i] - source[before + i]);
            }
        }
        return target;
    }
}
