package dev.trainbridge.modality.cv.transform;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.data.Pixels;
import dev.trainbridge.internal.ops.Resampling;
import dev.trainbridge.modality.cv.Image;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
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
        Pixels.imageShape(array, "(height, width, channels)");
        Resampling way =
                interpolation == Image.Interpolation.NEAREST
                        ? Resampling.NEAREST
                        : Resampling.LINEAR;
        try (NDArray tall = way.resize(array, -3, height, false)) {
            return way.resize(tall, -2, width, false).toType(DataType.FLOAT32, false);
        }
    }
}
