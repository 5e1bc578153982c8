package dev.trainbridge.internal.data;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import dev.trainbridge.Rig;
import dev.trainbridge.engine.DataException;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.zip.GZIPOutputStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class IdxImagesTest {
    private static final byte[] IMAGES =
            ByteBuffer.allocate(20)
                    .putInt(0x803)
                    .putInt(2)
                    .putInt(1)
                    .putInt(2)
                    .put(new byte[] {1, 2, 3, -1})
                    .array();
    private static final byte[] LABELS =
            ByteBuffer.allocate(10).putInt(0x801).putInt(2).put(new byte[] {7, 0}).array();

    @TempDir Path folder;

    private static byte[] gzipped(byte[] bytes) throws IOException {
        ByteArrayOutputStream out = new ByteArrayOutputStream();
        try (OutputStream gzip = new GZIPOutputStream(out)) {
            gzip.write(bytes);
        }
        return out.toByteArray();
    }

    private IdxImages read(String name, byte[] images) throws IOException {
        Files.createDirectories(folder.resolve(name).getParent());
        Files.write(folder.resolve(name), images);
        Files.write(folder.resolve("train-labels-idx1-ubyte"), LABELS);
        return IdxImages.read(folder, "train");
    }

    @ParameterizedTest
    @CsvSource({
        "train-images-idx3-ubyte, false",
        "train-images-idx3-ubyte.gz, true",
        "train-images-idx3-ubyte.gz, false",
        "TRAIN-IMAGES.IDX3-UBYTE, true",
        "train-images-idx3-ubyte/train-images.idx3-ubyte, false"
    })
    void filesAreReadAsPeopleKeepThem(String name, boolean gzip) throws IOException {
        IdxImages images = read(name, gzip ? gzipped(IMAGES) : IMAGES);
        assertArrayEquals(new byte[] {1, 2, 3, -1}, images.pixels());
        assertArrayEquals(new byte[] {7, 0}, images.labels());
        assertEquals(List.of(1, 2), List.of(images.height(), images.width()));
    }

    @Test
    void aFileCutOffAnywhereIsNamed() throws IOException {
        for (byte[] whole : List.of(IMAGES, gzipped(IMAGES))) {
            for (int length = 0; length < whole.length; length++) {
                byte[] cut = Arrays.copyOf(whole, length);
                Rig.assertRefused(
                        DataException.class,
                        "train-images-idx3-ubyte is cut off",
                        () -> read("train-images-idx3-ubyte", cut));
            }
        }
    }

    @Test
    void wrongAndMissingFilesAreNamed() {
        Rig.assertRefused(
                DataException.class, "has no train-images", () -> IdxImages.read(folder, "train"));
        Rig.assertRefused(
                DataException.class,
                "does not start as",
                () -> read("train-images-idx3-ubyte", LABELS));
        byte[] fourImages = ByteBuffer.wrap(IMAGES.clone()).putInt(4, 4).putInt(12, 1).array();
        Rig.assertRefused(
                DataException.class,
                "holds 4 images",
                () -> read("train-images-idx3-ubyte", fourImages));
    }
}
