package dev.trainbridge.internal.fit;

import java.nio.file.Path;

/**
 * How a trainer left its last fit that had a folder.
 *
 * @param validation null if it had none
 */
public record LastFit(Path folder, int steps, boolean hasFailed, Object train, Object validation) {}
