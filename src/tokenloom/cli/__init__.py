"""The command line: thin commands over the Python API. Each imports what it needs only when it runs."""

import contextlib

import click

from tokenloom import __version__
from tokenloom.cli import blends, curation, info, prepare, rebuild, texts
from tokenloom.cli.declare import Command
from tokenloom.own_process import discard_closed_output, ending_at_once, start_and_end_quickly


class _InOurOrder(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOurOrder)
@click.version_option(__version__, message="%(version)s", help="Show the version.")
def app() -> None:
    """The data layer for language models: raw text to token shards, blends, batches and benchmark prompts."""


for module in (prepare, blends, curation, rebuild, info, texts):
    for each in vars(module).values():
        if isinstance(each, Command):
            app.add_command(each)


def main(arguments: list[str] | None = None) -> None:
    start_and_end_quickly()
    discard_closed_output()
    with ending_at_once() if arguments is None else contextlib.nullcontext():  # or else a program has called it
        app(arguments, prog_name="tokenloom")
