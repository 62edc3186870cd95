"""The command `rebuild`."""

from typing import Any

from tokenloom.cli.declare import command
from tokenloom.cli.output import notice, say


@command("settings.curation:RebuildSettings")
def rebuild(**arguments: Any) -> None:
    """Run all steps that led to a selection again, on the same data or on more."""
    from tokenloom.datasets.dataset import node_of
    from tokenloom.inspection.chain import chain_of, outcome_of
    from tokenloom.rebuilding.rebuild import checked_plan, results_of
    from tokenloom.settings.curation import RebuildSettings

    settings = RebuildSettings(**arguments)
    plan = checked_plan(settings)
    say("# The plan:", "bold")
    for step in plan.steps:
        say(step.line)
    for change in plan.changes:
        notice("Warning", change)
    if settings.dry_run:
        return
    say()
    for result, step in zip(results_of(plan, settings), plan.steps, strict=False):
        if result is None:
            say(f"This part has done its share of {step.command}. Once all parts have ended, start them again.")
            return
        say(f"{result.name}: {outcome_of(chain_of(node_of(result))[-1])}")
    say(f"Wrote {arguments['out']}")
