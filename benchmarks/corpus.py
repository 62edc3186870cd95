"""About 1 GB of real text, built from Debian's packages (run `apt-get update` first).

Nothing in it is repeated, because fast tokenizers remember words and a repeated file would flatter them.

    mixed.jsonl   prose and C code, shuffled, in documents of log-normal length (4 kB on average)
    small.jsonl   its first 100 MB
    prose.txt     the prose alone: dictionaries, manuals, and a handbook in 26 languages
"""

import gzip
import html
import json
import random
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

_PACKAGES = "linux-source-6.1 dict-gcide dict-wn dict-foldoc debian-handbook python3.11-doc".split()  # noqa: SIM905
_PROSE = [
    "usr/share/dictd/*.dict.dz",
    "linux-source-6.1/Documentation/**/*.rst",
    "usr/share/doc/python3.11/html/_sources/**/*.txt",
    "usr/share/doc/debian-handbook/html/*/*.html",
]
_CODE = ["linux-source-6.1/**/*.[ch]"]
_SIZES = {"small.jsonl": 10**8, "mixed.jsonl": 10**9}


def _texts(root: Path, patterns: list[str]) -> Iterator[str]:
    seen_lines: set[str] = set()
    for path in (path for pattern in patterns for path in sorted(root.glob(pattern))):
        if path.is_symlink() or not path.is_file() or "asic_reg" in path.parts:  # machine-made register tables
            continue
        if path.suffix == ".dz":
            yield gzip.decompress(path.read_bytes()).decode(errors="replace")
        elif path.suffix != ".html":
            yield path.read_text("utf-8", "replace")
        else:  # a translation keeps many of its lines in English; those are taken once
            lines = html.unescape(re.sub("<[^>]+>", "", path.read_text("utf-8", "replace"))).splitlines()
            new = [line for line in map(str.strip, lines) if line and line not in seen_lines]
            seen_lines.update(new)
            yield "\n".join(new)


def _cut(texts: Iterable[str], rng: random.Random) -> list[str]:
    documents = []
    for text in texts:
        end = 0
        while (begin := end) < len(text):
            end = text.find("\n", begin + int(rng.lognormvariate(7.9, 1.0))) + 1 or len(text)
            documents.append(text[begin:end])
    return [document for document in documents if not document.isspace()]


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        root = Path(name)
        subprocess.run(["apt-get", "download", "-qq", *_PACKAGES], cwd=root, check=True)
        for archive in root.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
        subprocess.run(["tar", "xf", "usr/src/linux-source-6.1.tar.xz"], cwd=root, check=True)
        prose, code = _cut(_texts(root, _PROSE), rng), _cut(_texts(root, _CODE), rng)
    (folder / "prose.txt").write_text("".join(prose), "utf-8")
    labelled = [("prose", text) for text in prose] + [("code", text) for text in code]
    rng.shuffle(labelled)
    for name, size in _SIZES.items():
        with (folder / "partial").open("wb") as file:
            for number, (source, text) in enumerate(labelled):
                if file.tell() < size:
                    record = {"id": number, "source": source, "text": text}
                    file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
        (folder / "partial").rename(folder / name)
