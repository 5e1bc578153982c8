package dev.trainbridge.modality.cv.transform;

import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.data.Pixels;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.translate.Transform;

/**
 * Turns (height, width, channels) from 0 to 255 into FLOAT32 (channels, height, width) from 0 to 1.
 */
public class ToTensor implements Transform {
    public ToTensor() {}

    @Override
    public NDArray transform(NDArray array) {
        Shape image = Pixels.imageShape(array, "(height, width, channels)");
        int area = (int) image.size(0, 1);
        int channels = (int) image.tail();
        float[] source = Values.reals(array);
        float[] target = new float[source.length];
        for (int start = 0; start < source.length; start += area * channels) {
            for (int channel = 0; channel < channels; channel++) {
                for (int pixel = 0; pixel < area; pixel++) {
                    target[start + channel * area + pixel] =
                            source[start + pixel * channels + channel] / 255;
                }
            }
        }
        return array.getManager()
                .create(
                        target,
                        array.getShape().slice(0, -3).add(channels, image.get(0), image.get(1)));
    }
}
