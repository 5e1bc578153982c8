"""The step over sharded weights, where every run of the model is a collective.

So the ranks meet before each pass. They audit together, on one rank's batch. And one that has no
rows runs another's, and adds nothing.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from trainbridge.audit.auditor import Auditor
from trainbridge.audit.comparison import Comparison
from trainbridge.audit.samples import kind_of, spread_rows, uneven_parts
from trainbridge.audit.schedule import Schedule
from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.program import Pass, Program, ProgramTraits
from trainbridge.engines.contract.step import Purpose
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import World, known_to_all
from trainbridge.scoring.forecast import Forecast
from trainbridge.step.core import Core
from trainbridge.step.options import Options
from trainbridge.step.records import LaunchedStep, StepRequest
from trainbridge.step.splitter import Cut, refusal_between_ranks, require_no_graph
from trainbridge.values.batch import Batch, arrays_of, for_sending
from trainbridge.values.totals import Totals
from trainbridge.values.trees import Tree

_START_RANKS = "Start a rank for each device, with: torchrun --nproc-per-node=N your_program.py"
_MOST_AUDITED = 5  # Rows. A rank that ran out of memory alone would leave the others waiting.


@dataclass
class _Audits:
    """What every rank knows of one kind of batch."""

    schedule: Schedule = field(default_factory=Schedule)
    uneven: set[Hashable] = field(default_factory=set)
    edits: int = 0
    passes: int = 0


class LockstepCore(Core):
    def __init__(
        self, engine: Engine, options: Options, world: World, objective: Program | None = None
    ) -> None:
        if len(options.devices) > 1 or options.graphs or options.compile:
            raise TrainBridgeError(
                "Sharded weights take one device for each rank, and neither graphs nor compile. "
                + _START_RANKS
            )
        if world.size == 1 and not engine.is_sharded(options.model):
            raise TrainBridgeError(
                "shard_weights spreads the weights over the ranks of a job, and this process is "
                f"alone. {_START_RANKS}"
            )
        super().__init__(engine, replace(options, graphs=False), world, objective)
        self._audits: defaultdict[Hashable, _Audits] = defaultdict(_Audits)

    def launch_step(self, request: StepRequest) -> LaunchedStep | None:
        try:
            with self.world.announcing(), self.using(training=True):
                while self._objective and self._train(None, self._objective):
                    pass
        except BaseException:
            self.drop_pending_step()
            raise
        return super().launch_step(request)

    def evaluate(self, batch: Batch | None, program: Program | None) -> Totals:
        totals = super().evaluate(batch, program)
        self._guard_gradients_again()
        return totals

    def predict(self, batch: Batch, kind: type[Forecast] = Forecast) -> Tree:
        program = kind()
        with self.world.announcing(), self.using(batch, training=False):
            self._meet(batch, program, "a prediction", training=False)
            self._infer([batch], self._alone(batch, program, training=False))
        return program.output([batch], Findings())

    def audit_prediction(self, batch: Batch) -> Findings:
        return Findings()  # Each rank predicts for its whole batch.

    @contextmanager
    def predicting(self) -> Iterator[None]:
        with self.world.announcing():
            yield
            with self.turn(), self.using(training=False):
                while lent := self._meet(None, Forecast(), "a prediction", training=False):
                    self._infer([lent], self._alone(lent, Forecast(), training=False))
        self._guard_gradients_again()

    def upload(self, batch: Batch) -> None:
        pass

    def _guard_gradients_again(self) -> None:
        """Every run of the model needs the weights' own ``grad``, and so has lifted the guard."""
        if self.pending.rows:
            self.group.guard_gradients()

    def _add(
        self, batch: Batch, program: Program, is_last: bool, is_late: bool, accumulates: bool
    ) -> None:
        require_no_graph(batch)
        self._train(batch, program)

    def _train(self, batch: Batch | None, program: Program) -> bool:
        """Tell whether any rank had a batch."""
        if (lent := self._meet(batch, program, "a training pass", training=True)) is None:
            return False
        hints = self._hints(is_last=False, is_late=False)
        if batch is not None:
            cut = self._cut(batch, program, training=True)
            self._pass(batch, program, cut, True, self._forward_backward, **hints)
        else:
            plan = replace(self._alone(lent, program, True), adds_gradients=True, is_idle=True)
            self._run_pass([partial(self.group.replicas[0].train, lent, plan, None)], [lent], plan)
        return True

    def _evaluate_own(self, batch: Batch | None, program: Program) -> Totals:
        lent = self._meet(batch, program, "a pass of evaluation", training=False)
        if batch is not None:
            cut = self._cut(batch, program, training=False)
            return self._pass(batch, program, cut, False, self._totals_of)
        if lent is not None:
            self._infer([lent], self._alone(lent, Forecast(), training=False))
        return {}

    def _cut(self, batch: Batch, program: Program, training: bool) -> Cut:
        schedule = self._audits_of(batch, program, training).schedule
        is_split = batch.has_rows and self.world.size > 1
        return Cut([batch], schedule.findings, is_split, schedule)

    def _confirm_counts(self, plan: Pass) -> None:
        def run(batch: Batch, a_pass_later: bool = False) -> Comparison | None:
            return self._run_for_each(plan, batch, a_pass_later)[self.world.rank]

        self._weight_audits.confirm_counts(plan, run)
        while self._run_for_each(plan, None, None):
            pass

    def _run_for_each(
        self, plan: Pass, own: Batch | None, a_pass_later: bool | None
    ) -> dict[int, Comparison | None]:
        """All the ranks run whatever any of them has to count again."""
        run = partial(self._weight_audits.run_live, plan.program, plan.training)
        asked = enumerate(self.world.exchange("a recount", a_pass_later))
        return {rank: run(self._batch_of(rank, own), x) for rank, x in asked if x is not None}

    def _alone(self, batch: Batch, program: Program, training: bool) -> Pass:
        return Pass(program, ProgramTraits(None, False), batch, training, Findings(), self.notices)

    def _meet(
        self, batch: Batch | None, program: Program, topic: str, training: bool
    ) -> Batch | None:
        """Make any audits that are due. Return a batch to run, unless no rank has one."""
        self.group.sync(None, Purpose.TRAINING if training else Purpose.INFERENCE)
        wants = self.world.exchange(topic, batch and self._wanted_audit(batch, program, training))
        for want in filter(None, dict.fromkeys(wants)):
            self._audit(self._batch_of(wants.index(want), batch), program, training)
        having = [rank for rank, want in enumerate(wants) if want is not None]
        if not 0 < len(having) < len(wants):
            return batch
        lent = self._batch_of(having[0], batch)
        return batch or lent

    def _wanted_audit(self, batch: Batch, program: Program, training: bool) -> str:
        """Say what is new about a batch, if anything. Ranks that say the same share an audit."""
        audits = self._audits_of(batch, program, training)
        audits.passes += 1
        uneven = uneven_parts(batch, audits.uneven) if batch.has_rows else set()
        is_edited, audits.edits = audits.edits != self.group.traits.edits, self.group.traits.edits
        is_unproven = audits.schedule.is_survey_due(batch) or audits.schedule.findings.obstacle
        is_due = is_unproven or uneven or is_edited or audits.passes.bit_count() == 1
        return repr((_kind_of(batch), sorted(map(repr, uneven)))) if is_due else ""

    def _audit(self, batch: Batch, program: Program, training: bool) -> None:
        audits = self._audits_of(batch, program, training)
        self.group.sync(batch, Purpose.INFERENCE)
        if not batch.has_rows:
            return
        audits.uneven |= uneven_parts(batch, audits.uneven)
        if isinstance(program, Forecast):
            return
        sample, earlier = (
            spread_rows(batch, min(batch.rows, _MOST_AUDITED)),
            audits.schedule.findings,
        )
        auditor = Auditor(self.group.rehearsal, program.audited, sample, training, 1, earlier)
        if self.setup.always_splits or self.world.size == 1:
            if program.has_own_loss:
                audits.schedule.findings = self.setup.run_on(0, partial(auditor.survey, True))
            return
        auditor.with_ranks = True
        findings = self.setup.run_on(0, partial(auditor.prove, False))
        if auditor.saw_nan:  # That proves nothing either way.
            findings = earlier if earlier.is_proven else replace(findings, obstacle=None)
            audits.schedule.audit_soon()
        audits.schedule.findings = findings
        if findings.obstacle:
            if auditor.has_failed:
                self.setup.run_on(0, auditor.raise_own_error)
            raise known_to_all(refusal_between_ranks(findings.obstacle))

    def _audits_of(self, batch: Batch, program: Program, training: bool) -> _Audits:
        return self._audits[program.audit_key, training, _kind_of(batch)]

    def _batch_of(self, rank: int, own: Batch | None) -> Batch:
        if own is not None and self.world.size == 1:
            return own
        batch = self.world.object_from(rank, "a batch", lambda: own and for_sending(own))
        assert batch is not None
        return batch


def _kind_of(batch: Batch) -> Hashable:
    types = tuple(str(x.dtype) for x in arrays_of(batch.inputs))
    return kind_of(batch), batch.has_rows, tuple(dict.fromkeys(types))
