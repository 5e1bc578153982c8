package dev.trainbridge.internal.array;

/** What an array is to a block. */
public enum Role {
    PLAIN,
    WEIGHT,
    STATISTIC
}
