package dev.trainbridge.basicdataset.cv.classification;

import dev.trainbridge.modality.cv.transform.ToTensor;
import dev.trainbridge.translate.Pipeline;

/** MNIST's digits. Its pipeline starts with {@link ToTensor}, unless optPipeline replaces it. */
public final class Mnist extends IdxDataset {
    public static final int IMAGE_WIDTH = 28;
    public static final int IMAGE_HEIGHT = 28;
    public static final int NUM_CLASSES = 10;

    private Mnist(Builder builder) {
        super(builder, "mnist");
    }

    public static Builder builder() {
        return new Builder();
    }

    /** Builds a {@link Mnist}. */
    public static final class Builder extends IdxBuilder<Builder> {
        Builder() {
            pipeline = new Pipeline(new ToTensor());
        }

        public Mnist build() {
            return new Mnist(this);
        }

        @Override
        protected Builder self() {
            return this;
        }
    }
}
