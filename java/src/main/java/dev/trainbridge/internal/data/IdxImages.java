package dev.trainbridge.internal.data;

import dev.trainbridge.engine.DataException;
import java.io.BufferedInputStream;
import java.io.DataInputStream;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.FileVisitOption;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import java.util.zip.GZIPInputStream;
import java.util.zip.ZipException;

/**
 * Grey images and their labels, from a pair of files in MNIST's format.
 *
 * @param pixels the images one after another, a byte to a pixel
 */
public record IdxImages(byte[] pixels, byte[] labels, int height, int width) {
    private static final int UNSIGNED_BYTES = 0x800;

    /** Reads {@code PART-images-idx3-ubyte} and {@code PART-labels-idx1-ubyte}, gzipped or not. */
    public static IdxImages read(Path folder, String part) throws IOException {
        Path imageFile = find(folder, part + "-images", 3);
        Path labelFile = find(folder, part + "-labels", 1);
        int[] sizes = new int[3];
        byte[] pixels = readFile(imageFile, sizes);
        byte[] labels = readFile(labelFile, new int[1]);
        if (labels.length != sizes[0]) {
            throw new DataException(
                    imageFile
                            + " holds "
                            + sizes[0]
                            + " images, but "
                            + labelFile
                            + " holds "
                            + labels.length
                            + " labels. Use files of the same set.");
        }
        return new IdxImages(pixels, labels, sizes[1], sizes[2]);
    }

    private static Path find(Path folder, String stem, int axes) throws IOException {
        if (!Files.isDirectory(folder)) {
            throw new DataException(
                    folder + " is not a folder. Name the one that holds the MNIST-format files.");
        }
        // Unpackers on Windows leave a dot before "idx", and some a folder of the file's own name.
        Pattern name =
                Pattern.compile(
                        Pattern.quote(stem) + "[-.]idx" + axes + "-ubyte(\\.gz)?",
                        Pattern.CASE_INSENSITIVE);
        try (Stream<Path> files = Files.walk(folder, 2, FileVisitOption.FOLLOW_LINKS)) {
            return files.filter(
                            file ->
                                    Files.isRegularFile(file)
                                            && name.matcher(file.getFileName().toString())
                                                    .matches())
                    .filter(
                            file ->
                                    file.getParent().equals(folder)
                                            || name.matcher(
                                                            file.getParent()
                                                                    .getFileName()
                                                                    .toString())
                                                    .matches())
                    .sorted()
                    .findFirst()
                    .orElseThrow(
                            () ->
                                    new DataException(
                                            folder
                                                    + " has no "
                                                    + stem
                                                    + "-idx"
                                                    + axes
                                                    + "-ubyte, gzipped or not. Put all four"
                                                    + " MNIST-format files there."));
        }
    }

    private static byte[] readFile(Path file, int[] sizes) throws IOException {
        try (InputStream raw = new BufferedInputStream(Files.newInputStream(file));
                DataInputStream in =
                        new DataInputStream(isGzipped(raw) ? new GZIPInputStream(raw) : raw)) {
            if (in.readInt() != UNSIGNED_BYTES + sizes.length) {
                throw damaged(
                        file, "does not start as an MNIST-format file of its kind does", null);
            }
            long total = 1;
            for (int axis = 0; axis < sizes.length; axis++) {
                sizes[axis] = in.readInt();
                total *= sizes[axis];
                if (total < 1 || total > Integer.MAX_VALUE) {
                    throw damaged(file, "claims impossible sizes, " + Arrays.toString(sizes), null);
                }
            }
            // This grows as it reads, so a false size allocates nothing.
            byte[] values = in.readNBytes((int) total);
            if (values.length < total) {
                throw damaged(
                        file,
                        "is cut off after " + values.length + " of " + total + " values",
                        null);
            }
            if (in.read() >= 0) {
                throw damaged(file, "is longer than its header says", null);
            }
            return values;
        } catch (EOFException e) {
            throw damaged(file, "is cut off", e);
        } catch (ZipException e) {
            throw damaged(file, "is damaged: " + e.getMessage(), e);
        }
    }

    /** Goes by the content, since browsers unpack a download and leave its name alone. */
    private static boolean isGzipped(InputStream in) throws IOException {
        in.mark(2);
        int magic = in.read() | in.read() << 8;
        in.reset();
        return magic == GZIPInputStream.GZIP_MAGIC;
    }

    private static DataException damaged(Path file, String problem, Throwable cause) {
        return new DataException(file + " " + problem + ". Download or copy it again.", cause);
    }
}
