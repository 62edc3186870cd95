"""Reading a file as `prepare` does, without the cost of writing shards."""

from tokenloom.inputs.base import numbered_blocks
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.resolve import resolve_inputs


def blocks_of(given, **settings):
    options = ReadOptions(**settings)
    return [each for input in resolve_inputs(given, options).inputs for each in numbered_blocks(input, options)]


def read(given, **settings):
    """The texts, and the bad records."""
    blocks = [block for _, block in blocks_of(given, **settings)]
    return [text for block in blocks for text in block.texts().to_pylist()], [bad for b in blocks for bad in b.bad]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
