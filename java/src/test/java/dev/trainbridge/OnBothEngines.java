package dev.trainbridge;

import java.lang.annotation.Retention;
import java.lang.annotation.RetentionPolicy;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Runs a test with each engine's name. */
@Retention(RetentionPolicy.RUNTIME)
@Tag("engine")
@ParameterizedTest
@ValueSource(strings = {"PyTorch", "MXNet"})
public @interface OnBothEngines {}
