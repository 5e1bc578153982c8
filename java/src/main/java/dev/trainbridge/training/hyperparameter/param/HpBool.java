package dev.trainbridge.training.hyperparameter.param;

import java.util.List;

/** True or false. */
public class HpBool extends HpCategorical<Boolean> {
    public HpBool(String name) {
        super(name, List.of(false, true));
    }
}
