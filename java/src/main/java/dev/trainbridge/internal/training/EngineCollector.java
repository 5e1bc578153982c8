package dev.trainbridge.internal.training;

import dev.trainbridge.internal.session.Collector;
import dev.trainbridge.training.GradientCollector;

/** A collector under its public type. */
public final class EngineCollector extends Collector implements GradientCollector {}
