package dev.trainbridge.training.listener;

import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.training.Trainer;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import java.util.function.Consumer;

/** Saves the model's parameters when training ends, and if asked after every few epochs. */
public class SaveModelTrainingListener extends TrainingListenerAdapter {
    private final Path folder;
    private String overrideModelName;
    private int checkpoint;
    private Consumer<Trainer> onSaveModel = trainer -> {};
    private int epoch;
    private int savedEpoch = -1;

    public SaveModelTrainingListener(String outputDir) {
        this(outputDir, null);
    }

    public SaveModelTrainingListener(String outputDir, String overrideModelName) {
        this(outputDir, overrideModelName, -1);
    }

    /** Saves under another name unless it is null, and every so many epochs if that is positive. */
    public SaveModelTrainingListener(String outputDir, String overrideModelName, int checkpoint) {
        Settings.check(outputDir != null, "The folder to save in is null. Name one.");
        folder = Path.of(outputDir);
        this.overrideModelName = overrideModelName;
        this.checkpoint = checkpoint;
    }

    @Override
    public void onEpoch(Trainer trainer) {
        epoch = Math.max(epoch + 1, Access.LOG.of(trainer).epochs());
        if (checkpoint > 0 && epoch % checkpoint == 0) {
            saveModel(trainer);
        }
    }

    @Override
    public void onTrainingEnd(Trainer trainer) {
        epoch = Math.max(epoch, Access.LOG.of(trainer).epochs()); // It may have been resumed.
        if (savedEpoch != epoch && trainer.getModel().getBlock().isInitialized()) {
            saveModel(trainer);
        }
    }

    public String getOverrideModelName() {
        return overrideModelName;
    }

    public void setOverrideModelName(String overrideModelName) {
        this.overrideModelName = overrideModelName;
    }

    public int getCheckpoint() {
        return checkpoint;
    }

    public void setCheckpoint(int checkpoint) {
        this.checkpoint = checkpoint;
    }

    /** Sets what runs before each save, to add properties to the model, say. */
    public void setSaveModelCallback(Consumer<Trainer> onSaveModel) {
        this.onSaveModel = onSaveModel;
    }

    /** Saves now. A failure is thrown, where DJL would only log it. */
    protected void saveModel(Trainer trainer) {
        trainer.getModel().setProperty("Epoch", Integer.toString(epoch));
        onSaveModel.accept(trainer);
        try {
            trainer.getModel().save(folder, overrideModelName);
        } catch (IOException e) {
            throw new UncheckedIOException("The model cannot be saved in " + folder + ".", e);
        }
        savedEpoch = epoch;
    }
}
