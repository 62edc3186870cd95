"""What `select` knows of a training run, from its loader's state: where it stands, and the column `seen`."""

from typing import Any

from tokenloom.errors import TokenloomError, warn
from tokenloom.lazy import lazy
from tokenloom.loading.load import load_node
from tokenloom.queries.expression import mentioned_columns
from tokenloom.settings.curation import SelectSettings
from tokenloom.training.run import order_behind, training_state
from tokenloom.training.seen import Seen
from tokenloom.training.state import AnotherRun
from tokenloom.tree.exclusions import why_not_subtractable
from tokenloom.tree.node import Node

SEEN = "seen"


def warn_of_stored_seen(node: Node, settings: SelectSettings) -> None:
    """Warn that a stored `seen` is used. It is out of date, and would replay all that the run has drawn since."""
    runs = [run for each in node.selections() if each.selection and (run := each.selection.notes.get("run"))]
    if runs and settings.state is None and mentioned_columns(str(settings.where or ""), [SEEN]):
        warn(f"The column {SEEN} is as it was stored, after {runs[0]['step']:,} steps. For a later step, pass `state`.")


class RunSoFar:
    """`node` is what is selected from. The state is checked at once, and the counting is left to `seen`."""

    def __init__(self, settings: SelectSettings, node: Node) -> None:
        assert settings.state is not None
        self._saved = training_state(settings.state)
        self.tokens = self._saved.tokens
        # Windows are looked up in their order, and a map would leave all of the index in this process's memory.
        sampling = self._saved.settings
        is_scattered = sampling["shuffle"] == "documents" or sampling["packing"] == "best_fit"
        if settings.run is None:
            run = load_node(settings.data, **settings.opening, mmap=is_scattered)
        else:
            run = load_node(settings.run, dtype=settings.dtype, mmap=is_scattered)
            if why_not_subtractable(run, node):
                raise TokenloomError(
                    f'The run on "{run.name}" has other shards than "{node.name}", so `seen` would be 0 even for a '
                    "text that it has trained on. Select from the run's own shards, or for new data, leave out `state`."
                )
        try:
            self._order = order_behind(self._saved, run.mix())
        except AnotherRun as error:
            raise TokenloomError(
                f'The loader state is not of a run on "{run.name}": {"; ".join(error.differences)}. '
                "Pass as `run` the dataset or config that the run trains on."
            ) from None
        if not self._saved.records_skips:
            warn("A state of version 0.2 does not say which steps were skipped. If any were, they count as `seen`.")
        if rest := -self.tokens % self._order.window:
            warn(
                f"The run stands {rest:,} tokens before the end of a window of `max_seq_len`. A new stage begins only "
                "after those, and they are not yet `seen`. To replay none, take the state of a step that ends a window."
            )

    @property
    def notes(self) -> dict[str, Any]:
        return {"step": self._saved.step, "tokens": self.tokens}

    @lazy
    def seen(self) -> Seen:
        return Seen(self._order, self._saved)
