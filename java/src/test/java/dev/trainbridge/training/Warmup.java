package dev.trainbridge.training;

/** A schedule that is no part of the class whose loss uses it. */
final class Warmup {
    int step;

    int next() {
        return ++step;
    }
}
