"""`tokenloom verify`."""

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.output import say


def verify(path: options.DatasetPath, dtype: options.Dtype = None) -> None:
    """Check every file against its checksum."""
    counts = tl.verify(path, dtype=dtype)
    say(f"Shards that match their checksums: {counts['shards_with_checksums']:,}")
    if others := counts["shards"] - counts["shards_with_checksums"]:
        say(f"Shards of other tools, which have no checksums, with a sound index: {others:,}")
    if "selections" in counts:
        say(f"Selections that match their checksums and their parents: {counts['selections']:,}")
