"""A loader's saved state: one position, and enough about the run to refuse the state of another."""

from collections.abc import Mapping
from typing import Any

from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError, check_version
from tokenloom.sampling.sample_order import Order

VERSION = 1


class RunIdentity:
    """All that decides the samples. Paths, names, batch size and world size are not part of it."""

    def __init__(self, order: Order, evaluate: bool | str) -> None:
        names = ("seed", "seq_len", "shuffle", "packing", "overlong")
        self._settings = {name: getattr(order, name) for name in names} | {"evaluate": evaluate}
        self._stages: list[dict[str, Any]] = []
        for start, weights in order.stages:
            drawn = [(source, weight) for source, weight in zip(order.sources, weights, strict=True) if weight]
            self._stages.append(
                {
                    "first_sample": start,
                    "sources": len(drawn),
                    "tokens": sum(source.stream.num_tokens for source, _ in drawn),
                    "data": digest([source.stream.fingerprint for source, _ in drawn]),
                    "weights": digest([str(weight) for _, weight in drawn]),
                    "sampling": digest([[source.seed, str(source.first_shuffled_epoch)] for source, _ in drawn]),
                }
            )

    def state(self, position: int, step: int) -> dict[str, Any]:
        # Stages not yet entered have decided no sample, so they may still change.
        entered = [dict(stage) for stage in self._stages if stage["first_sample"] < max(position, 1)]
        return {"version": VERSION, "position": position, "step": step, **self._settings, "stages": entered}

    def check(self, saved: Mapping[str, Any]) -> tuple[int, int]:
        """The saved position and step, if the state is this run's."""
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise TokenloomError("This is not a loader state. Pass what `Loader.state_dict()` returned.")
        check_version("The loader state", saved["version"], VERSION)
        position, step, stages = saved.get("position"), saved.get("step"), saved.get("stages")
        counts_fit = type(position) is int and type(step) is int and min(position, step) >= 0
        if not counts_fit or not isinstance(stages, list) or not all(isinstance(each, Mapping) for each in stages):
            raise TokenloomError("The loader state is damaged. Pass what `Loader.state_dict()` returned.")
        assert isinstance(position, int) and isinstance(step, int)
        differences = [
            f"{name} was {saved.get(name)!r} and is now {value!r}"
            for name, value in self._settings.items()
            if saved.get(name) != value
        ]
        ours = self.state(position, step)["stages"]
        then, now = ([stage.get("first_sample") for stage in each] for each in (stages, ours))
        if then != now:
            differences.append(f"stages before sample {position:,} began at samples {then} and now begin at {now}")
        for number, (old, new) in enumerate(zip(stages, ours, strict=False), start=1):
            where = f" in stage {number}" if len(ours) > 1 else ""
            if old.get("data") != new["data"]:
                sizes = [f"{each.get('tokens')} tokens in {each.get('sources')} source(s)" for each in (old, new)]
                differences.append(f"the data or its order{where} differs: it was {sizes[0]} and is now {sizes[1]}")
            else:
                differences += [
                    f"the {key}{where} changed" for key in ("weights", "sampling") if old.get(key) != new[key]
                ]
        if differences:
            raise TokenloomError(
                f"The loader state is from another run: {'; '.join(differences)}. Restore those settings, or start "
                "without the state. To change the mix, append a stage that begins at or after token "
                f"{position * self._settings['seq_len']:,}; for a joined blend, do so in a new blend round it."
            )
        return position, step
