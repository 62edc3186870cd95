"""Write a tree of shards as a config file. Both `prepare` and `discover` do it through here."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenloom import storage

VERSION = 1
VERSION_KEY = "tokenloom_version"

_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z_][\w./-]*", re.ASCII)
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


@dataclass(slots=True)
class ShardTree:
    """A shard, part of one, or a blend of other trees."""

    num_tokens: int
    num_documents: int
    path: str | None = None
    dtype: str | None = None
    shares: tuple[float, float] | None = None  # of the shard's documents, where not all belong
    name: str | None = None
    members: list["ShardTree"] = field(default_factory=list)
    weights: list[float] | None = None  # by default the members' tokens

    @classmethod
    def blend(cls, members: list["ShardTree"], name: str | None = None) -> "ShardTree":
        tokens, documents = sum(each.num_tokens for each in members), sum(each.num_documents for each in members)
        return cls(tokens, documents, name=name, members=members)

    @property
    def member_weights(self) -> list[float]:
        return self.weights or [member.num_tokens for member in self.members]

    def to_config(self, folder: str) -> dict[str, Any]:
        if len(self.members) == 1:  # Fast-LLM refuses a blend of one
            return self.members[0].to_config(folder)
        if self.path is None:
            members = [member.to_config(folder) for member in self.members]
            named = {"name": self.name} if self.name else {}
            return {"type": "blended", **named, "datasets": members, "weights": self.member_weights}
        shard = {"type": "memmap", "path": storage.relative(self.path, folder)}
        if self.dtype:
            shard["dtype"] = self.dtype
        if self.shares is None:
            return shard
        return {"type": "slice", "begin": self.shares[0], "end": self.shares[1], "dataset": shard}


def config_bytes(tree: ShardTree, path: str) -> bytes:
    """The file to be saved at `path`; the paths in it are relative to that."""
    metadata = {VERSION_KEY: VERSION, "num_documents": tree.num_documents, "num_tokens": tree.num_tokens}
    content = {"config": tree.to_config(storage.parent(path)), "metadata": metadata}
    return "".join(_yaml_lines(content, "", "")).encode()


def _yaml_lines(mapping: dict[str, Any], first_indent: str, indent: str) -> Iterator[str]:
    """By hand, because PyYAML takes longer to write 10,000 shards than we take to find and open them."""
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield f"{first_indent}{key}:\n"
            yield from _yaml_lines(value, indent + "  ", indent + "  ")
        elif not isinstance(value, list):
            yield f"{first_indent}{key}: {_scalar(value)}\n"
        elif not isinstance(value[0], dict):
            yield f"{first_indent}{key}: [{', '.join(map(_scalar, value))}]\n"
        else:
            yield f"{first_indent}{key}:\n"
            for member in value:
                if len(member) == 2:
                    yield f"{indent}- {{type: {member['type']}, path: {_scalar(member['path'])}}}\n"
                else:
                    yield from _yaml_lines(member, indent + "- ", indent + "  ")
        first_indent = indent


def _scalar(value: str | float) -> str:
    if not isinstance(value, str):
        text = repr(value)
        return text.replace("e", ".0e") if "." not in text else text  # YAML 1.1 reads 1e-07 as a string
    if _PLAIN.fullmatch(value):
        return value
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
