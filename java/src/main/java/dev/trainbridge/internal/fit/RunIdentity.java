package dev.trainbridge.internal.fit;

import dev.trainbridge.engine.CheckpointException;
import dev.trainbridge.internal.array.Fingerprint;
import dev.trainbridge.internal.files.Home;
import dev.trainbridge.internal.remote.RemoteFolder;
import dev.trainbridge.internal.session.Ranks;
import dev.trainbridge.internal.session.Session;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;

/**
 * The one rule by which a fit is the run in its folder: the same model, data, validation and loss.
 * Weights are compared as they are loaded, and layers in the first pass. Where nothing differs but
 * not all could be compared, the run goes on, and its models so far are kept. In a job, rank 0
 * decides.
 */
public final class RunIdentity<X extends Exception> {
    /** For {@link #warn}. */
    static final String HAS_ENDED =
            " is of a run that has ended, so it was loaded and nothing was trained. Ask for more,"
                    + " or name a new folder.";

    private static final int REFUSED = 1;
    private static final int OTHER_SCORES = 2;
    private static final int OTHER_BATCHES = 4;
    // After so many passes that were all alike, a block is taken to have no branches.
    private static final int STEADY_PASSES = 16;

    private final Session session;
    private final Ranks ranks;
    private final Subject<X> subject;
    private final Plan plan;
    private final AtomicReference<LastFit> lastFit;
    private final int epochs;
    private final Path path;
    private final Map<String, String> loss;
    private final List<String> changes = new ArrayList<>();
    private final List<DataMark> outgrown = new ArrayList<>();
    private ModelMark model = new ModelMark();
    private boolean awaitsFirstPass;
    private boolean wasSteady;
    private RemoteFolder folder;
    private DataMark train;
    private DataMark validation;
    private int found;
    private boolean hasBegun;
    private boolean hasOtherScores;
    private Long firstBatch;
    private long firstBatchSeed;
    private boolean awaitsFirstBatch;

    /**
     * What a fit trains on.
     *
     * @param loop the name by which a checkpoint knows the face that wrote it
     * @param validation null if there is none
     * @param blocks the kinds of the model's innermost blocks, which tell without a pass
     * @param leave how the user asks to go on from another run all the same
     */
    public record Subject<X extends Exception>(
            String loop,
            DataView<X> train,
            DataView<X> validation,
            Object loss,
            List<String> blocks,
            String leave) {}

    RunIdentity(Trainee<?, X> trainee, Path path, int epochs) {
        session = trainee.session();
        subject = trainee.subject();
        plan = trainee.plan();
        lastFit = trainee.lastFit();
        this.epochs = epochs;
        this.path = Path.of(Home.absolute(path)).normalize();
        ranks = session.ranks();
        loss = LossDescription.of(subject.loss());
    }

    /**
     * Throws unless this fit may go on from the folder's latest checkpoint, if it has one. Nothing
     * has been loaded yet. Returns true if the epoch that was under way must begin again.
     */
    boolean admit(RemoteFolder opened) throws IOException, X {
        folder = opened;
        train = DataMark.of(subject.train(), false);
        validation = subject.validation() == null ? null : DataMark.of(subject.validation(), true);
        boolean beginsAgain = false;
        if (folder.latest().isPresent()) {
            Map<?, ?> position = ranks.world().savedPosition(folder.latest().get());
            if (!subject.loop().equals(position.get("loop"))) {
                throw refusal(
                        " was not written by a fit in "
                                + subject.loop()
                                + ". Load it yourself, and name a new folder.");
            }
            compare(position, requireNoRollback());
            beginsAgain = (settle(true, "") & OTHER_BATCHES) != 0;
            awaitsFirstBatch &= !beginsAgain;
        }
        hasBegun = true;
        session.watchPasses(this::notePass);
        return beginsAgain;
    }

    /**
     * Takes the checksum of each epoch's first batch. Returns true if a stream has moved on since
     * the checkpoint, so that none of its batches is to be passed over.
     */
    boolean beginEpoch(long seed, long mark) {
        boolean isResumed = awaitsFirstBatch;
        boolean isOther = isResumed && firstBatch != mark;
        firstBatch = mark;
        firstBatchSeed = seed;
        awaitsFirstBatch = false;
        if (isOther) {
            noteOtherFirstBatch();
        }
        return isResumed
                && settle(true, " The trainer now holds that run's weights.") != 0
                && train.rows() < 0;
    }

    /** For rank 0, when the rows that it has passed over are not those that were trained on. */
    void noteOtherBatches() {
        note("it stopped inside an epoch of other batches than these", false);
        settle(false, "");
    }

    /** Notes a part of the run that cannot be restored, which all the ranks find alike. */
    void noteUnrestored(String change) {
        note(change, false);
        settle(false, "");
    }

    /** Tells, once, that results from now on cannot be compared with those so far. */
    boolean takeOtherScores() {
        boolean taken = hasOtherScores;
        hasOtherScores = false;
        return taken;
    }

    /** Returns what a checkpoint's position must hold for {@link #admit}. */
    Map<String, Object> position() {
        Map<String, Object> own = new HashMap<>();
        own.putAll(Map.of("loss", loss, "train", train.plain(), "ranks", ranks.size()));
        own.put("validation", validation == null ? List.of() : validation.plain());
        own.put("outgrown", outgrown.stream().map(DataMark::plain).toList());
        own.put("model", model.plain());
        own.put("blocks", subject.blocks());
        own.put("first_batch", firstBatch);
        own.put("first_batch_seed", firstBatchSeed);
        return Map.of("loop", subject.loop(), "best_by", plan.criterion(), "identity", own);
    }

    /** Lets the trainer's next fit know that the folder's run is its own. */
    void leave(boolean hasFailed) {
        if (hasBegun) {
            session.watchPasses(null);
            Object trained = subject.train().dataset();
            Object validated = validation == null ? null : subject.validation().dataset();
            lastFit.set(new LastFit(path, session.steps(), hasFailed, trained, validated));
        }
    }

    /** Returns this trainer's last fit, if that was in this folder and no step has followed. */
    private LastFit requireNoRollback() {
        LastFit last = lastFit.get();
        boolean isOwn =
                last != null && last.folder().equals(path) && last.steps() == session.steps();
        if (isOwn && last.hasFailed()) {
            warn(" is loaded again, since this trainer's fit failed. Any later steps are undone.");
        } else {
            session.storage().requireNoRollback(folder.latest().get());
        }
        return isOwn ? last : null;
    }

    private void compare(Map<?, ?> position, LastFit own) throws IOException, X {
        String criterion = position.get("best_by") instanceof String stored ? stored : "";
        if (Double.isFinite((Double) position.get("best_loss"))
                && !criterion.equals(plan.criterion())) {
            note("it chose its best by another result than optMonitor names", true);
        }
        if (!(position.get("identity") instanceof Map<?, ?> then)) {
            folder.keepEarlier(false); // It is too old to show that this is its run.
            return;
        }
        LossDescription.change((Map<?, ?>) then.get("loss"), loss)
                .ifPresent(how -> note("its loss " + how, true));
        compareValidation(DataMark.from(then.get("validation")), own);
        boolean isInsideAnEpoch = (Long) position.get("batch") > 0;
        boolean isLive = own != null && own.train() == subject.train().dataset();
        model = ModelMark.from(then.get("model"));
        boolean hasOtherBlocks =
                then.get("blocks") instanceof List<?> blocks && !blocks.equals(subject.blocks());
        if (hasOtherBlocks) {
            note("its model had other layers", false);
            model = new ModelMark();
        }
        awaitsFirstPass = ranks.rank() == 0 && own == null && !hasOtherBlocks;
        wasSteady = (Long) position.get("batch") >= STEADY_PASSES || epochsIn(position) > 0;
        DataMark trained = DataMark.from(then.get("train"));
        keepUnlessProved(trained, train, isLive);
        train = isLive ? withSampleOf(trained, train) : train;
        if ((Long) then.get("ranks") == ranks.size()) {
            firstBatch = (Long) then.get("first_batch");
            firstBatchSeed = (Long) then.get("first_batch_seed");
        }
        awaitsFirstBatch = isInsideAnEpoch && firstBatch != null;
        if (then.get("outgrown") instanceof List<?> marks) {
            marks.forEach(mark -> outgrown.add(DataMark.from(mark)));
        }
        if (epochsIn(position) >= epochs && outgrown.stream().anyMatch(train::isLike)) {
            return; // An earlier fit of this program, with nothing left to do.
        }
        if (!trained.isLike(train)) {
            compareTraining(trained, isInsideAnEpoch);
        } else if (train.rows() < 0
                && !(isInsideAnEpoch || isLive || firstBatch == null)
                && firstBatch != DataMark.ofFirstBatch(subject.train(), firstBatchSeed)) {
            noteOtherFirstBatch();
        }
    }

    private void compareTraining(DataMark then, boolean isInsideAnEpoch) throws IOException, X {
        boolean hasGrown =
                then.rows() > 0
                        && train.rows() > then.rows()
                        && then.isLike(DataMark.upTo(then.rows(), subject.train()));
        if (!hasGrown) {
            note("it was trained on " + train.changeFrom(then), judgesTraining());
        } else if (isInsideAnEpoch) {
            note("it stopped inside an epoch, and the data has grown since", judgesTraining());
        }
        if (hasGrown) {
            outgrown.add(then);
        }
        boolean mayBeNoise = then.rows() == train.rows() && then.inMemory() == train.inMemory();
        found |= (mayBeNoise ? 0 : OTHER_BATCHES) | (judgesTraining() ? OTHER_SCORES : 0);
    }

    private void compareValidation(DataMark then, LastFit own) {
        if (then == null || validation == null) {
            if (then != validation) {
                note(then == null ? "it had no validation data" : "it had validation data", true);
            }
            return;
        }
        boolean isLive = own != null && own.validation() == subject.validation().dataset();
        keepUnlessProved(then, validation, isLive);
        if (isLive) {
            validation = withSampleOf(then, validation);
        }
        if (!then.isLike(validation)) {
            note("it was validated on " + validation.changeFrom(then), !judgesTraining());
        }
    }

    private void keepUnlessProved(DataMark then, DataMark now, boolean isLive) {
        if (!isLive && !(then.isWhole() && now.isWhole())) {
            folder.keepEarlier(false);
        }
    }

    /** Takes each training pass, before it has had any effect. */
    private void notePass(Fingerprint pass) {
        ModelMark.Match match = awaitsFirstPass ? model.compare(pass) : ModelMark.Match.SAME;
        awaitsFirstPass = false;
        if (match == ModelMark.Match.OTHER_LAYERS && wasSteady) {
            note("its model had other layers", false);
            settle(false, " The trainer now holds that run's weights.");
            model = new ModelMark();
        } else if (match != ModelMark.Match.SAME) {
            folder.keepEarlier(false);
        }
        model.add(pass);
    }

    private static long epochsIn(Map<?, ?> position) {
        return position.get("epoch") instanceof Long epochs
                ? epochs
                : ((List<?>) position.get("history")).size();
    }

    /** The very same data set may have noise of its own, which has gone on. */
    private static DataMark withSampleOf(DataMark then, DataMark now) {
        DataMark same = new DataMark(now.rows(), now.inMemory(), then.sample(), then.all());
        return same.equals(then) ? then : now;
    }

    private boolean judgesTraining() {
        return plan.monitor() == null
                ? validation == null
                : !plan.monitor().startsWith("validate_");
    }

    private void noteOtherFirstBatch() {
        note(
                "its last epoch began with another batch: these are other batches, or their order"
                        + " or noise cannot be restored",
                judgesTraining());
    }

    private void note(String change, boolean ofScores) {
        changes.add(change);
        found |= REFUSED | (ofScores ? OTHER_SCORES : 0);
    }

    /** Refuses what has been noted, or makes room for it. Returns what was found. */
    private int settle(boolean withAllRanks, String remark) {
        int agreed =
                withAllRanks && ranks.size() > 1 ? (int) ranks.world().fromFirst(found) : found;
        String how = changes.isEmpty() ? "rank 0 says why" : String.join("; ", changes);
        changes.clear();
        found = 0;
        boolean isRefused = (agreed & REFUSED) != 0;
        if (isRefused && plan.isStrict()) {
            throw refusal(
                    " cannot be taken up as the same run: "
                            + how
                            + ". Pass the same data and loss, or for a new run name a new folder."
                            + " To go on from it all the same, "
                            + subject.leave()
                            + "."
                            + remark);
        }
        boolean ofScores = (agreed & OTHER_SCORES) != 0;
        if (isRefused || ofScores) {
            hasOtherScores |= ofScores;
            warn(
                    " goes on as another run: "
                            + (isRefused ? how : "its data has grown")
                            + ". Its models will be kept in "
                            + folder.keepEarlier(ofScores)
                            + ".");
        }
        return agreed;
    }

    private CheckpointException refusal(String ofTheCheckpoint) {
        return new CheckpointException(folder.latest().get() + ofTheCheckpoint, null);
    }

    /** Warns of something about the latest checkpoint. */
    void warn(String ofTheCheckpoint) {
        System.getLogger("dev.trainbridge")
                .log(System.Logger.Level.WARNING, folder.latest().get() + ofTheCheckpoint);
    }
}
