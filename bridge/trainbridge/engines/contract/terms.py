"""A scalar, such as a loss, as a sum of terms, and the rules by which shards' terms add up."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainbridge.engines.contract.operations import Tensor
from trainbridge.values.outputs import Path

PRODUCT = "product"  # Of vectors. It adds up, but either may have been divided by a count.
UNSEEN = "unseen"  # The origin of every term, on an engine that does not show where it came from.
NEGLIGIBLE = 1e-3  # An epsilon, or a floor, that adds nothing to a count of items.


class Factor(NamedTuple):
    """Something that a term was divided or multiplied by."""

    value: Tensor | float
    divides: bool
    is_inside: bool = False  # The term's core has it already, as a mean has its count.
    is_exact: bool = False  # It is a mean's own count, a sum or a mean, so nobody has clamped it.
    is_computed: bool = False  # It was a tensor, and so is no constant of the program.
    is_unclamped: bool = False  # This time it is the very count that went into a clamp.
    clamped_from: float | None = None  # If this time a clamp has changed it.
    has_gradient: bool = False  # Then it is no count, since weights are constants in backward.
    source: Hashable = None  # Tells which tensor it was.
    is_ratio: bool = False  # It is a mean, such as the share of a mask.
    epsilon: float = 0.0  # What has been added to a count, to keep it from being zero.
    # The rest are for plain numbers, which may be counts that Python has raised.
    is_read: bool = False  # Python has read a count of just this value.
    seen: frozenset[float] = frozenset()  # The counts and the tensors' sizes that it has read.
    follows_zero: bool = False  # A count that Python read was zero, or a sum had no elements.
    follows_one: bool = False  # One that it read was 1, and none was zero.
    is_of_nothing: bool = False  # Nothing that it divides can have had an item either.


class Lineage(NamedTuple):
    """What went into a value. Each of these sets has a bit for each member, within one pass."""

    weights: int = 0
    uses: int = 0  # The operations that took a weight.
    columns: int = 0  # Selections among a prediction's.
    pieces: int = 0  # Arrays of data, and selections from them.
    masks: int = 0  # Comparisons that pick the elements which equal one number.
    order: int = 0  # Of the highest derivative that was taken.
    site: int | None = None  # For a scalar, the place in the user's code that made it.
    may_be_sum: bool = False  # A scalar of many numbers, which nothing is known to have averaged.
    is_partial: bool = False  # Only the site was followed, and the value counts as data.

    @property
    def is_predicted(self) -> bool:
        return bool(self.weights and self.pieces)


@dataclass
class Site:
    """A place in the user's code that makes terms, and how they have been weighed."""

    length: int  # The most terms that went through the same weights, on its first pass.
    is_loop: bool | None = None  # None while it has made one term, and divided it by 1.
    lone_weight: float | None = None  # What that term would weigh if this is no loop.


@dataclass
class LossHistory:
    """What the passes so far have shown of a loss, where batches have no rows."""

    sites: dict[int, Site] = field(default_factory=dict)
    penalties: set[int] = field(default_factory=set)  # The sites of terms in the weights alone.
    constants: set[float] = field(default_factory=set)  # Each n or 1/n that has fitted no size.
    plain_passes: int = 0  # In a row, with no new site and none that made several terms.


class Place(NamedTuple):
    """Where a mean is to be found in a run."""

    path: Path
    form: Hashable = None
    term: int | None = None  # None if all the terms make one mean.


class Doubt(NamedTuple):
    """A batch or a shard may have fewer items than it has been weighed for."""

    weight: float
    place: Place
    true_weight: float | None = None  # Where that is known.
    signs: tuple[bool, bool] = (False, False)  # Its count followed a zero, and its loss was zero.
    core: float = 0.0  # Of its mean, by which another run is known to have repeated the pass.
    unit: float = 1.0  # What a single item may weigh.
    is_at_floor: bool = False  # One that an audit has found.
    is_replaced: bool = False  # It is known not to be the count.
    needs_proof: bool = False  # Nothing that Python did in the pass tells what the count was.
    is_least: bool = True  # One large batch would divide by this weight at least.
    names: tuple[str, ...] = ()  # Of the scores that have it.
    rules: "ByTerms | None" = None


class Weighed(NamedTuple):
    """How one shard's loss would be weighed by itself."""

    way: str
    weight: Tensor | float | None
    rows: int
    names: tuple[str, ...]  # Of the scores that have this weight.
    is_empty: bool = False  # Its loss was looked at, and was zero or has had no items yet.
    doubt: Doubt | None = None


@dataclass
class Weighing:
    """How the training batches so far have been weighed."""

    way: str = ""  # The first one's.
    is_mixed: bool = False  # Another way has come since.
    is_empty: bool = True  # Every loss has been zero.
    is_in_use: bool = True  # False for a loss that gives its weight itself.
    per_row: float = 1.0  # What a row is to weigh beside the pending step's counts.
    counted: list[list[Weighed]] = field(default_factory=list)  # That step's batches, in shards.


class Term(NamedTuple):
    """Its value is the core, with the factors that are not inside it."""

    core: Tensor | float
    origin: str = ""  # The reduction that made the core, if that is known.
    size: int = 0  # How many elements that took.
    factors: tuple[Factor, ...] = ()
    length: int = 0  # Of the first axis of what it took.
    lineage: Lineage | None = None  # Of the core, where it is followed.


def form_of(terms: Sequence[Term]) -> tuple[Hashable, ...]:
    """Describe all of these terms but their values."""
    return tuple(
        (term.origin, *((factor.divides, factor.is_inside) for factor in term.factors))
        for term in terms
    )


class TermRule(NamedTuple):
    """A "mean" is weighed by its counts, and "same" does not depend on the rows.

    "rows" is for any other term. It weighs whole batches, and no split is proven by it.
    """

    kind: Literal["mean", "rows", "sum", "same", "zero"]
    counts: tuple[int, ...] = ()  # The positions of the factors that make a mean's weight.
    per_row: float = 0.0  # Of that weight, if it was in proportion to the rows.
    ignores_zeros: bool = False  # It was so even where the count followed a zero.
    unit: float = 0.0  # All such weights were its multiples, so one item counts for no more.
    least: float = 0.0  # Of those weights, if Python made them. No floor can be higher.
    floor: float = 0.0  # To which Python is known to raise them.
    is_read: bool = False  # Each was a count that Python had read.
    scales: frozenset[float] = frozenset()  # Each was a number that it had seen, times these.
    is_even: bool | None = False  # They went with the rows. Equal shards alone cannot tell.
    held: tuple[tuple[int, float], ...] = ()  # Other factors' values, which may be floors.
    saw_no_items: bool = False  # One of a sum's may be so only since its sample had none.
    is_blind: bool = False  # Its sample had too few items, so an earlier rule knows better.
    is_lone: bool = False  # It is blind, since only one shard had any.

    @property
    def is_averaged(self) -> bool:
        return self.kind in ("mean", "rows")


@dataclass(frozen=True)
class ByTerms:
    """The rules for each form that a scalar has had. Under None, it is taken as one term."""

    rules: Mapping[Hashable, tuple[TermRule, ...]]
    is_reweighed: bool = False  # Its batch is to weigh something else than its own count.

    @property
    def every_rule(self) -> list[TermRule]:
        return [rule for rules in self.rules.values() for rule in rules]

    @property
    def kinds(self) -> set[str]:
        return {rule.kind for rule in self.every_rule}

    @property
    def is_sum(self) -> bool:
        return "sum" in self.kinds and not self.kinds & {"mean", "rows"}

    @property
    def common_means(self) -> list[TermRule]:
        """One rule of each form whose terms are all means, with one floor or none."""
        each = self.rules.values()
        return [x[0] for x in each if {(r.kind, r.floor) for r in x} == {("mean", x[0].floor)}]

    @property
    def is_blind(self) -> bool:
        """Whether no sample has yet had items enough for any of its terms."""
        return all(rule.is_blind for rule in self.every_rule)

    @property
    def has_lone_terms(self) -> bool:
        return any(rule.is_lone for rule in self.every_rule)

    def without_lone_terms(self) -> "ByTerms":
        each = self.rules.items()
        return ByTerms({form: rules for form, rules in each if not any(r.is_lone for r in rules)})

    @property
    def is_open(self) -> bool:
        """Whether its sample may have had too few rows to show what it divides by."""
        return any(rule.is_blind or rule.held for rule in self.every_rule)

    @property
    def straddles_a_floor(self) -> bool:
        """Whether its sample's count may have been past one that the shards' were under."""
        return any(rule.kind == "rows" and rule.least for rule in self.every_rule)

    @property
    def may_hide_a_count(self) -> bool:
        """Whether what Python divides by has so far been a constant, or the number of rows."""
        return any(
            rule.per_row and rule.least if rule.counts else rule.held for rule in self.every_rule
        )

    @property
    def needs_peers(self) -> bool:
        """One weight can wait for the step's division. Several are needed before backward."""
        (rules, *other_forms) = self.rules.values()
        kinds = {rule.kind for rule in rules}
        has_one_weight = "sum" not in kinds and sum(rule.is_averaged for rule in rules) <= 1
        is_simple = has_one_weight or kinds == {"sum"}
        return bool(other_forms) or self.is_reweighed or not is_simple
