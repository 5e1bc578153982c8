package dev.trainbridge.internal.data;

import dev.trainbridge.modality.cv.Image;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.awt.image.BufferedImage;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.Iterator;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.IntStream;
import javax.imageio.ImageIO;
import javax.imageio.ImageReader;
import javax.imageio.stream.ImageInputStream;
import javax.imageio.stream.MemoryCacheImageInputStream;

/** An image that ImageIO has decoded. */
public record DecodedImage(BufferedImage pixels) implements Image {
    /** Decodes an image, or throws an exception that names its source. */
    public static Image read(InputStream in, String source) throws IOException {
        try (ImageInputStream stream = new MemoryCacheImageInputStream(in)) {
            Iterator<ImageReader> readers = ImageIO.getImageReaders(stream);
            if (!readers.hasNext()) {
                throw new IOException("its format is unknown");
            }
            ImageReader reader = readers.next();
            try {
                // The JPEG reader fills in what a cut-off file lacks, and only warns.
                AtomicBoolean truncated = new AtomicBoolean();
                reader.addIIOReadWarningListener(
                        (from, warning) ->
                                truncated.compareAndSet(false, warning.contains("Truncated")));
                reader.setInput(stream);
                BufferedImage pixels = reader.read(0);
                if (truncated.get()) {
                    throw new IOException("it is cut off");
                }
                return new DecodedImage(pixels);
            } finally {
                reader.dispose();
            }
        } catch (IOException | RuntimeException e) {
            throw new IOException(
                    source
                            + " cannot be read as an image: "
                            + e.getMessage()
                            + ". Replace or remove it.",
                    e);
        }
    }

    @Override
    public int getWidth() {
        return pixels.getWidth();
    }

    @Override
    public int getHeight() {
        return pixels.getHeight();
    }

    @Override
    public NDArray toNDArray(NDManager manager, Flag flag) {
        int[] colours = colours();
        ByteBuffer bytes = ByteBuffer.allocate(colours.length * flag.numChannels());
        for (int colour : colours) {
            int red = colour >> 16 & 0xff;
            int green = colour >> 8 & 0xff;
            int blue = colour & 0xff;
            if (flag == Flag.COLOR) {
                bytes.put((byte) red).put((byte) green).put((byte) blue);
            } else {
                bytes.put((byte) Math.round(0.299f * red + 0.587f * green + 0.114f * blue));
            }
        }
        return manager.create(
                bytes.flip(),
                new Shape(getHeight(), getWidth(), flag.numChannels()),
                DataType.UINT8);
    }

    private int[] colours() {
        if (pixels.getColorModel().getNumColorComponents() > 1) {
            return pixels.getRGB(0, 0, getWidth(), getHeight(), null, 0, getWidth());
        }
        // getRGB takes grey for linear light, and would brighten it.
        long white = (1L << pixels.getColorModel().getComponentSize(0)) - 1;
        int[] greys = pixels.getRaster().getSamples(0, 0, getWidth(), getHeight(), 0, (int[]) null);
        return IntStream.of(greys).map(grey -> 0x010101 * (int) (grey * 255L / white)).toArray();
    }
}
