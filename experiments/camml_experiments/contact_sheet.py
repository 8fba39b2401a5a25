"""A page of the images whose labels are least certain, for a person to check."""

import base64
import heapq
import html
import io
import logging
from collections.abc import Sequence
from pathlib import Path

from camml_jax.data import pictures
from camml_jax.runs import workdir

Ranking = Sequence[tuple[str, float]]  # labels and their probabilities, the most probable first
_MOST_SHOWN = 500
_SIDE = 180
_OPENING = (
    '<!DOCTYPE html>\n<meta charset="utf-8"><meta name="generator" content="camml-predict">\n'
)
_STYLE = f"""<title>Least certain first</title>
<style>
body {{ font: 14px system-ui, sans-serif; margin: 2em; }}
main {{ display: flex; flex-wrap: wrap; gap: 1.5em; }}
figure {{ width: {_SIDE}px; margin: 0; overflow-wrap: anywhere; }}
img {{ width: {_SIDE}px; height: {_SIDE}px; object-fit: contain; background: #eee; }}
figcaption div:first-child {{ font-weight: bold; }}
small {{ color: #666; }}
</style>
"""
_log = logging.getLogger(__name__)


class ContactSheet:
    """Keeps the least certain of the images that it is shown, and writes them as one HTML file.

    Raises:
        ValueError: If `path` is not a place for an HTML file, or holds one that is not a sheet.
    """

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
            raise ValueError(f"--sheet={path} must name an .html file, in a folder that exists")
        if path.exists() and not path.read_bytes().replace(b"\r", b"").startswith(
            _OPENING.encode()
        ):
            raise ValueError(
                f"{path} is not a contact sheet, and would be lost: choose another name"
            )
        self._path, self._count = path, 0
        self._kept: list[tuple[float, int, pictures.Entry, Ranking]] = []

    def add(self, entry: pictures.Entry, ranking: Ranking) -> None:
        """Offers an image with its labels."""
        self._count += 1
        heapq.heappush(self._kept, (-ranking[0][1], self._count, entry, ranking))
        if len(self._kept) > _MOST_SHOWN:
            heapq.heappop(self._kept)

    def write(self) -> None:
        """Writes the page, which holds its own pictures."""
        # Read in their first order, which a compressed tar needs.
        kept = sorted(self._kept, key=lambda item: item[1])
        figures = [(ranking[0][1], _figure(entry, ranking)) for _, _, entry, ranking in kept]
        body = "\n".join(figure for _, figure in sorted(figures, key=lambda pair: pair[0]))
        heading = f"<h1>The {len(kept):,} least certain of {self._count:,} images</h1>"
        workdir.write_text(self._path, f"{_OPENING}{_STYLE}{heading}\n<main>\n{body}\n</main>\n")
        _log.info("Wrote %s", self._path)


def _text(text: str) -> str:
    return html.escape(text.encode("utf-8", "backslashreplace").decode())


def _figure(entry: pictures.Entry, ranking: Ranking) -> str:
    image = pictures.upright(entry.read(), entry.name, _SIDE)
    image.thumbnail((_SIDE, _SIDE))
    image.save(saved := io.BytesIO(), "JPEG", quality=85)
    source = f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"
    labels = "".join(f"<div>{_text(label)} {share:.0%}</div>" for label, share in ranking)
    caption = f"<figcaption>{labels}<small>{_text(entry.name)}</small></figcaption>"
    return f'<figure><img src="{source}" alt="">{caption}</figure>'
