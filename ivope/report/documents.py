"""Result documents of every kind, read and turned into a report's contents."""

import importlib
import json
from typing import Any

from ivope.errors import unknown
from ivope.files import PathLike
from ivope.ope.result import read_document, refusing
from ivope.report.contents import Contents

# Each has a module of its name here, with `contents(document)`.
KINDS = ("evaluation", "benchmark", "regression")


def kind_of(document: dict[str, Any]) -> str:
    kind = document.get("kind", "evaluation")
    if kind not in KINDS:
        raise unknown("kind of result", kind, KINDS)
    return kind


def contents_of(document: dict[str, Any]) -> Contents:
    # A path that is not UTF-8 is kept whole in the document, and no table or page can hold it so.
    document = json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
    return importlib.import_module(f"ivope.report.{kind_of(document)}").contents(document)


def read(path: PathLike) -> tuple[dict[str, Any], Contents]:
    """A saved document and its contents. Figures are drawn now, so that a malformed file is refused by name."""
    with refusing(path):
        document = read_document(path)
        contents = contents_of(document)
        for chart in contents.charts:
            _ = chart.sheet
    return document, contents
