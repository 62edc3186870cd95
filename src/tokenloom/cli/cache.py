"""`tokenloom cache`."""

from typing import Annotated

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.declare import Option
from tokenloom.cli.output import print_json, say, table


def cache(clear: Annotated[bool, Option(help="Delete the entries.")] = False, json: options.Json = False) -> None:
    """List or clear the cache. It holds the tokens of load_chunks and of text entries in configs."""
    entries = tl.cache(clear=clear)
    if json:
        print_json(entries)
        return
    from tokenloom.storage import cache_folder

    rows = [
        [", ".join(each["sources"][:2]), each["documents"], each["tokens"], f"{each['bytes'] / 1e6:,.1f}"]
        for each in entries
    ]
    if rows:
        table(["source", "documents", "tokens", "MB"], rows)
    say(f"{'Deleted entries' if clear else 'Entries'} in {cache_folder()}: {len(entries)}")
