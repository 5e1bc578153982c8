/** Multi-device training in DJL's vocabulary. */
@SuppressWarnings("module") // The engine for DJL is built later.
module dev.trainbridge {
    requires java.desktop;
    requires java.management;

    exports dev.trainbridge;
    exports dev.trainbridge.basicdataset.cv.classification;
    exports dev.trainbridge.basicmodelzoo.basic;
    exports dev.trainbridge.basicmodelzoo.cv.classification;
    exports dev.trainbridge.engine;
    exports dev.trainbridge.inference;
    exports dev.trainbridge.metric;
    exports dev.trainbridge.modality.cv;
    exports dev.trainbridge.modality.cv.transform;
    exports dev.trainbridge.ndarray;
    exports dev.trainbridge.ndarray.index;
    exports dev.trainbridge.ndarray.types;
    exports dev.trainbridge.nn;
    exports dev.trainbridge.nn.convolutional;
    exports dev.trainbridge.nn.core;
    exports dev.trainbridge.nn.norm;
    exports dev.trainbridge.nn.pooling;
    exports dev.trainbridge.nn.recurrent;
    exports dev.trainbridge.nn.transformer;
    exports dev.trainbridge.repository;
    exports dev.trainbridge.training;
    exports dev.trainbridge.training.dataset;
    exports dev.trainbridge.training.evaluator;
    exports dev.trainbridge.training.hyperparameter;
    exports dev.trainbridge.training.hyperparameter.param;
    exports dev.trainbridge.training.initializer;
    exports dev.trainbridge.training.listener;
    exports dev.trainbridge.training.loss;
    exports dev.trainbridge.training.optimizer;
    exports dev.trainbridge.training.tracker;
    exports dev.trainbridge.training.util;
    exports dev.trainbridge.translate;
    exports dev.trainbridge.util;
    exports dev.trainbridge.internal to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.array to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.bridge to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.data to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.session to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.remote to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.fit to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.files to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.params to
            dev.trainbridge.djl;
    exports dev.trainbridge.internal.ops to
            dev.trainbridge.djl;
}
