"""A loader's saved state: where the run stands, the sizes of its steps, and enough to refuse the state of another.

`torch.distributed.checkpoint` loads in place, into the keys of a fresh state, and takes the keys of nested dicts for
keys too. So every state has the same keys, what grows is a list of lists, and no two states share a part.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tokenloom.arrays import digest
from tokenloom.corpus.identity import stage_identity
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError, check_version, warn
from tokenloom.sampling.checks import packing_of
from tokenloom.sampling.packed_in_groups import may_be_grouped
from tokenloom.sampling.sample_order import Order
from tokenloom.spelling import option
from tokenloom.training.timeline import Leg, Timeline

VERSION = 3

# Arguments of `Dataset.samples`. The last four are stored as a list under "packing", so that a checkpoint that holds
# a state of version 2 has every key.
_SETTINGS = ("seed", "seq_len", "max_seq_len", "shuffle", "overlong")
_PACKING = ("packing", "pad_documents_to", "keep_untrained", "pack_in_groups")
_DAMAGED = "The loader state is damaged. Pass what `Loader.state_dict()` returned."


class AnotherRun(TokenloomError):
    """The state does not fit the data or the settings."""

    differences: list[str]


def _refusal(differences: list[str], advice: str) -> AnotherRun:
    error = AnotherRun(
        f"The loader state is from another run: {'; '.join(differences)}. Restore those settings, or start without "
        f"the state.{advice}"
    )
    error.differences = differences
    return error


class StageRecord(NamedTuple):
    """A stage of the blend. Its identity tells whether it has changed, and the three digests before that say how."""

    first_token: int
    sources: int
    tokens: int
    data: str
    weights: str
    sampling: str
    identity: str  # empty before version 3


class ExclusionRecord(NamedTuple):
    """A selection that is shut out of the run."""

    first_token: int
    documents: int
    fingerprint: str

    @classmethod
    def of(cls, first_token: int, stream: Stream) -> "ExclusionRecord":
        return cls(first_token, stream.num_documents, stream.fingerprint)


# Exclusions that were added when their first token had passed, and the token from which each has held.
Late = dict[ExclusionRecord, int]
Record = TypeVar("Record", StageRecord, ExclusionRecord, Leg)


@dataclass(frozen=True)
class State:
    """A state of any version, checked for damage."""

    position: int  # samples consumed
    step: int
    num_samples: int | None  # None for an endless run, and in version 1, which has no timeline either
    settings: dict[str, Any]
    evaluate: bool | str  # False, or whether "all" tokens or "some" samples are covered
    stages: list[StageRecord]  # those entered; the others have decided no sample, so they may still change
    exclusions: list[ExclusionRecord]  # likewise
    timeline: Timeline
    late: Late

    @property
    def records_skips(self) -> bool:
        """Whether skipped steps are on record. They are from version 3, which is told by a stage having an identity."""
        return bool(self.stages[0].identity)

    @property
    def tokens(self) -> int:
        tokens: int = self.position * self.settings["seq_len"]
        return tokens

    def trained_before(self, token: int) -> list[range]:
        """The stretches of the run's tokens that were in its steps so far, in samples that start before this token."""
        timeline = self.timeline
        # Steps that the state has no sizes of began at the start, and left nothing out.
        first = timeline.legs[0] if timeline.legs else Leg(self.step, self.position, self.settings["seq_len"], 1)
        taken = [(range(first.first_sample), first.seq_len)]
        edges = [first.first_step, *(step for stretch in timeline.skipped for step in stretch), self.step]
        for stretch in map(range, edges[::2], edges[1::2]):
            for leg, steps in timeline.steps_by_leg(stretch):
                taken.append((range(leg.samples_of(steps[0]).start, leg.samples_of(steps[-1]).stop), leg.seq_len))
        tokens = (range(each.start * size, min(each.stop, -(-token // size)) * size) for each, size in taken)
        return list(filter(None, tokens))

    def as_dict(self) -> dict[str, Any]:
        counts = {"position": self.position, "step": self.step, "num_samples": self.num_samples}
        tables: dict[str, list[Any]] = {
            "stages": self.stages,
            "exclusions": self.exclusions,
            "legs": self.timeline.legs,
        }
        lists = {name: [list(record) for record in records] for name, records in tables.items()}
        for row, exclusion in zip(lists["exclusions"], self.exclusions, strict=True):
            row += [self.late[exclusion]] if exclusion in self.late else []
        for first, end in self.timeline.skipped:
            lists["legs"][self.timeline.number_of(first)] += [first, end]
        settings = {name: self.settings[name] for name in _SETTINGS}
        settings["packing"] = [self.settings[name] for name in _PACKING]
        return {"version": VERSION, **counts, **settings, "evaluate": self.evaluate, **lists}

    @staticmethod
    def from_dict(saved: object) -> "State":
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise TokenloomError("This is not a loader state. Pass what `Loader.state_dict()` returned.")
        check_version("The loader state", saved["version"], VERSION)
        try:
            content = _from_version_1(saved) if saved["version"] == 1 else saved
            packing = [content["packing"], None, True, False] if saved["version"] < 3 else content["packing"]
            stages = content["stages"] if saved["version"] >= 3 else [[*row[:6], ""] for row in content["stages"]]
            state = State(
                content["position"],
                content["step"],
                content["num_samples"],
                {name: content[name] for name in _SETTINGS} | dict(zip(_PACKING, packing, strict=True)),
                content["evaluate"],
                _records(StageRecord, stages),
                _records(ExclusionRecord, [row[:3] for row in content["exclusions"]]),
                _timeline_of(content["legs"]),
                {ExclusionRecord(*row[:3]): token for row in content["exclusions"] for token in row[3:]},
            )
        except (KeyError, TypeError, ValueError) as error:
            raise TokenloomError(_DAMAGED) from error
        if not state._makes_sense():
            raise TokenloomError(_DAMAGED)
        return state

    def _makes_sense(self) -> bool:
        legs = self.timeline.legs
        skips = [step for stretch in self.timeline.skipped for step in stretch]
        counts = [self.position, self.step, self.num_samples or 0, *(number for leg in legs for number in leg)]
        counts += [*skips, *self.late.values()]
        sizes = [self.settings["seq_len"], _window(self.settings), *(min(leg.seq_len, leg.batch_size) for leg in legs)]
        are_whole = all(type(number) is int for number in counts + sizes)
        if not are_whole or min(counts) < 0 or min(sizes) < 1 or not self.stages:
            return False
        steps = [legs[0].first_step, *skips, self.step] if skips else []
        return legs == sorted(legs) and steps == sorted(steps)


def _from_version_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    def stage_of(old: Any) -> Any:
        if isinstance(old, list):  # a partial load in place has left a fresh state's stages
            return old
        return [old["first_sample"] * saved["seq_len"], *(old[name] for name in StageRecord._fields[1:6])]

    absent: dict[str, Any] = {"num_samples": None, "max_seq_len": None, "exclusions": [], "legs": []}
    return {**saved, **absent, "stages": [stage_of(old) for old in saved["stages"]]}


def _timeline_of(rows: Any) -> Timeline:
    """After a leg's own numbers come the first step and the end of each stretch of skipped steps that begins in it."""
    size = len(Leg._fields)
    steps = [step for row in rows for step in row[size:]]
    return Timeline(_records(Leg, [row[:size] for row in rows]), list(zip(steps[::2], steps[1::2], strict=True)))


def _records(kind: type[Record], rows: Any) -> list[Record]:
    types = list(kind.__annotations__.values())
    if any([type(value) for value in row] != types for row in rows):
        raise TokenloomError(_DAMAGED)
    return [kind(*row) for row in rows]


def _window(settings: Mapping[str, Any]) -> Any:
    """The length of the rows that are shuffled and blended."""
    return settings["max_seq_len"] or settings["seq_len"]


class OrderSignature:
    """All that decides the samples: what a state records of its run, and is held against when it is loaded.

    Paths, names, batch size and world size are not part of it.
    """

    def __init__(self, order: Order, evaluate: bool | str) -> None:
        self._settings: dict[str, Any] = {name: getattr(order, name) for name in (*_SETTINGS, *_PACKING)}
        self._settings["packing"] = order.given_packing
        self._order, self._evaluate = order, evaluate
        self._stages = []
        for start, weights in order.stages:
            drawn = [(source, weight) for source, weight in zip(order.sources, weights, strict=True) if weight]
            stage = StageRecord(
                first_token=start * order.window,
                sources=len(drawn),
                tokens=sum(source.stream.num_tokens for source, _ in drawn),
                data=digest([source.stream.fingerprint for source, _ in drawn]),
                weights=digest([str(weight) for _, weight in drawn]),
                sampling=digest([[source.seed, str(source.first_shuffled_epoch)] for source, _ in drawn]),
                identity=stage_identity(order.sources, weights),
            )
            self._stages.append(stage)
        self._exclusions = sorted(ExclusionRecord.of(*each) for each in order.exclusions)

    def state(self, position: int, step: int, num_samples: int | None, timeline: Timeline, late: Late) -> State:
        stages, exclusions = self._entered(position * self._settings["seq_len"])
        return State(position, step, num_samples, self._settings, self._evaluate, stages, exclusions, timeline, late)

    def late_after(self, saved: State) -> Late:
        """The late exclusions of a run that goes on from this state: its own, and those that were added since."""
        added = [each for each in self._entered(saved.tokens)[1] if each not in saved.exclusions]
        return saved.late | dict.fromkeys(added, saved.tokens)

    def describe(self) -> str:
        """One line that is equal for runs of the same samples."""
        # Grain's checkpoints hold this line, so a setting that changes no sample must not change it.
        order, names = self._order, ["seed", "seq_len", "max_seq_len", "shuffle", "packing", "overlong"]
        if order.pad_documents_to:
            names.append("pad_documents_to")
        if not order.keep_untrained and any(packed.num_untrained for packed in order.layout.packed.values()):
            names.append("keep_untrained")
        if order.drawing.grouped:
            names.append("pack_in_groups")
        settings = ", ".join(f"{name}={getattr(order, name)!r}" for name in names)
        return f"data={digest([[stage[:6] for stage in self._stages], self._exclusions])!r}, {settings}"

    def position_of(self, saved: State) -> int:
        """The first of our samples of which the saved run has consumed nothing. Refuses the state of another run.

        That holds for the saved run's `pack_in_groups`, which `needs_no_groups` tells.
        """
        stages, exclusions = self._entered(saved.tokens)
        changed = self._changed_settings(saved)
        changed_settings = [f"{name} was {then!r} and is now {now!r}" for name, (then, now) in changed.items()]
        if _window(saved.settings) != _window(self._settings):
            raise _refusal(changed_settings, _advice_on_length(saved))
        if changed_settings:
            arguments = ", ".join(option(name, then) for name, (then, _) in changed.items())
            raise _refusal(
                changed_settings, "" if "evaluate" in changed else f" To go on, pass {arguments} to samples()."
            )
        if differences := _changed_stages(saved, stages):
            advice = (
                f" To change the mix, append a stage that begins at or after token {saved.tokens:,}; for a joined "
                "blend, do so in a new blend round it. To shut documents out, list them under `exclude` in that stage."
            )
            raise _refusal(differences, advice)
        _check_exclusions(saved, exclusions)
        seq_len: int = self._settings["seq_len"]
        return -(-saved.tokens // seq_len)

    def needs_no_groups(self, saved: State) -> bool:
        """Whether the saved run has drawn on a source that it packed at once, and that ours packs in groups."""
        grouped = self._order.drawing.grouped
        return not saved.settings["pack_in_groups"] and any(n in grouped for n in self._drawn(saved))

    def _drawn(self, saved: State) -> list[int]:
        """The sources of the stages that the saved run has entered."""
        order = self._order
        entered = [weights for start, weights in order.stages if start * order.window < max(saved.tokens, 1)]
        return [number for number in range(len(order.sources)) if any(weights[number] for weights in entered)]

    def _entered(self, tokens: int) -> tuple[list[StageRecord], list[ExclusionRecord]]:
        stages = [stage for stage in self._stages if stage.first_token < max(tokens, 1)]
        return stages, [each for each in self._exclusions if each.first_token < tokens]

    def _changed_settings(self, saved: State) -> dict[str, tuple[Any, Any]]:
        """Then and now, each setting whose change would have given the saved run other samples."""
        then, now = saved.settings | {"evaluate": saved.evaluate}, self._settings | {"evaluate": self._evaluate}
        order, free = self._order, {"seq_len", "max_seq_len"} if _window(then) == _window(now) else set()
        drawn = self._drawn(saved)
        if all(packing_of(order.sources[n], saved.settings["packing"]) == order.packings[n] for n in drawn):
            free.add("packing")
        packed = [order.layout.packed[number] for number in drawn if number in order.layout.packed]
        if not packed and "packing" in free:
            free.add("overlong")
        if then["keep_untrained"] == now["keep_untrained"] or not any(each.num_untrained for each in packed):
            free.add("keep_untrained")
        if order.pack_in_groups or not any(may_be_grouped(order.sources[n], order.packings[n]) for n in drawn):
            free.add("pack_in_groups")
        return {name: (then[name], now[name]) for name in now if name not in free and then[name] != now[name]}


def _advice_on_length(saved: State) -> str:
    window = _window(saved.settings)
    return (
        f" With `max_seq_len={window}` this state loads at any `seq_len` that divides {window}. A run that is to reach "
        "longer samples must have their length as `max_seq_len` from its start."
    )


def _changed_stages(saved: State, stages: list[StageRecord]) -> list[str]:
    differences = []
    then, now = ([stage.first_token // saved.settings["seq_len"] for stage in each] for each in (saved.stages, stages))
    if then != now:
        differences.append(f"stages before sample {saved.position:,} began at samples {then} and now begin at {now}")
    for number, (old, new) in enumerate(zip(saved.stages, stages, strict=False), start=1):
        where = f" in stage {number}" if len(stages) > 1 else ""
        if old.data != new.data:
            sizes = [f"{each.tokens} tokens in {each.sources} source(s)" for each in (old, new)]
            differences.append(f"the data or its order{where} differs: it was {sizes[0]} and is now {sizes[1]}")
        else:
            changed = [name for name in ("weights", "sampling") if getattr(old, name) != getattr(new, name)]
            if not changed and old.identity not in ("", new.identity):
                changed = ["edits, overlong, loss_mask_path or tokenizer of a source"]
            differences += [f"the {name}{where} changed" for name in changed]
    return differences


def _check_exclusions(saved: State, exclusions: list[ExclusionRecord]) -> None:
    """An exclusion moves no other token, so adding one is always safe. Losing one lets its documents back in."""
    lost = [
        f"{each.documents:,} document(s) were excluded from token {each.first_token:,}, and that has changed"
        for each in saved.exclusions
        if each not in exclusions
    ]
    if lost:
        advice = f" To shut out more, list another selection in a stage from token {saved.tokens:,} or later."
        raise _refusal(lost, advice)
    for each in exclusions:
        if each not in saved.exclusions:
            warn(
                f"{each.documents:,} document(s) are excluded from token {each.first_token:,}, but the run reached "
                f"token {saved.tokens:,} without that. They are shut out from here on. For `show` and `find` to be "
                f"right about the steps already taken, begin that stage at from_tokens: {saved.tokens}."
            )
