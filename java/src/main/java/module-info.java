/** Multi-device training in DJL's vocabulary. */
module dev.trainbridge {
    exports dev.trainbridge;
    exports dev.trainbridge.engine;
    exports dev.trainbridge.metric;
    exports dev.trainbridge.ndarray;
    exports dev.trainbridge.ndarray.types;
    exports dev.trainbridge.nn;
    exports dev.trainbridge.nn.core;
    exports dev.trainbridge.training;
    exports dev.trainbridge.training.dataset;
    exports dev.trainbridge.training.evaluator;
    exports dev.trainbridge.training.initializer;
    exports dev.trainbridge.training.listener;
    exports dev.trainbridge.training.loss;
    exports dev.trainbridge.training.optimizer;
    exports dev.trainbridge.training.tracker;
    exports dev.trainbridge.training.util;
    exports dev.trainbridge.translate;
    exports dev.trainbridge.util;
}
