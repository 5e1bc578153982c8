package dev.trainbridge.basicdataset.cv.classification;

/** Zalando's Fashion-MNIST. As in DJL, it has no pipeline by default. */
public final class FashionMnist extends IdxDataset {
    public static final int IMAGE_WIDTH = 28;
    public static final int IMAGE_HEIGHT = 28;
    public static final int NUM_CLASSES = 10;

    private FashionMnist(Builder builder) {
        super(builder, "fashion-mnist");
    }

    public static Builder builder() {
        return new Builder();
    }

    /** Builds a {@link FashionMnist}. */
    public static final class Builder extends IdxBuilder<Builder> {
        Builder() {}

        public FashionMnist build() {
            return new FashionMnist(this);
        }

        @Override
        protected Builder self() {
            return this;
        }
    }
}
