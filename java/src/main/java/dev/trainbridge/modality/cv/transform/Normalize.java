package dev.trainbridge.modality.cv.transform;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.data.Pixels;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.translate.Transform;
import java.util.stream.Stream;

/** Takes each channel's mean from (channels, height, width), and divides by its deviation. */
public class Normalize implements Transform {
    private final float[] mean;
    private final float[] std;

    public Normalize(float[] mean, float[] std) {
        this.mean = mean.clone();
        this.std = std.clone();
    }

    @Override
    public NDArray transform(NDArray array) {
        Shape image = Pixels.imageShape(array, "(channels, height, width)");
        if (Stream.of(mean, std)
                .anyMatch(values -> values.length != 1 && values.length != image.head())) {
            throw new DataException(
                    mean.length
                            + " means and "
                            + std.length
                            + " deviations do not fit an image of shape "
                            + image
                            + ". Give one for each channel, and put ToTensor first.");
        }
        int area = (int) image.size(1, 2);
        float[] values = Values.reals(array);
        for (int i = 0; i < values.length; i++) {
            values[i] = (values[i] - mean[i / area % mean.length]) / std[i / area % std.length];
        }
        return array.getManager().create(values, array.getShape());
    }
}
