"""What the pictures of `plan` and `info` share."""

import io
from typing import Any

from tokenloom import storage
from tokenloom.display import one_line
from tokenloom.errors import TokenloomError, import_extra

COLORS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9"]
GREY = "C7"  # for the rest
_LABEL_LENGTH = 40


def new_figure(height: float) -> Any:
    return import_extra("matplotlib.figure", "plot").Figure(figsize=(9, height), dpi=130, layout="constrained")


def as_label(text: str) -> str:
    """Matplotlib would take what stands between dollar signs for a formula."""
    return one_line(text, _LABEL_LENGTH).replace("$", r"\$")


def save(figure: Any, path: str) -> None:
    """The format follows the end of `path`."""
    image = io.BytesIO()
    try:
        figure.savefig(image, format=path.rpartition(".")[2].lower())
    except ValueError as error:
        raise TokenloomError(f"{path}: cannot draw into such a file. End its name in .png, .svg or .pdf.") from error
    storage.write_bytes(path, image.getvalue())
