package dev.trainbridge.modality.cv;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;

/** A picture in memory. Immutable. */
public interface Image {
    int getWidth();

    int getHeight();

    default NDArray toNDArray(NDManager manager) {
        return toNDArray(manager, Flag.COLOR);
    }

    /** Returns UINT8 values of shape (height, width, channels). Transparency is left out. */
    NDArray toNDArray(NDManager manager, Flag flag);

    /** The channels that an image is read into, whatever its file has. */
    enum Flag {
        GRAYSCALE,
        COLOR;

        public int numChannels() {
            return this == COLOR ? 3 : 1;
        }
    }

    /** How pixels are resampled. */
    enum Interpolation {
        NEAREST,
        BILINEAR
    }
}
