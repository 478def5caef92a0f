"""Files whose path says that they are for testing or validation."""

import os
import re

_HELD_OUT = {"test", "testset", "val", "valid", "validation", "holdout", "heldout"}
_HELD_OUT_BESIDE_TRAIN = {"dev", "eval", "evaluation", "testing"}  # alone, these often mean something else
_TITLE = re.compile(r"(?<![^/])[A-Z][a-z]+([ _-][A-Z][a-z]+)+\.(txt|md)$")  # of one document, as in Val_Kilmer.txt
_TRAIN = {"train", "training"}


def held_out_by_name(paths: list[str]) -> list[str]:
    """Of the folders that all the paths share only the last counts, since the rest is just where the data is kept."""
    shared = os.path.dirname(os.path.commonprefix(paths))
    labels = {path: _labels(path[len(shared) :]) | {_folder_label(os.path.basename(shared))} for path in paths}
    has_train = any(found & _TRAIN for found in labels.values())
    wanted = _HELD_OUT | _HELD_OUT_BESIDE_TRAIN if has_train else _HELD_OUT
    return [path for path, found in labels.items() if found & wanted and not _TRAIN & _labels(os.path.basename(path))]


def _folder_label(name: str) -> str:
    return name.lower().removeprefix("split=")


def _labels(path: str) -> set[str]:
    """The words that could name a split: test in test_sft-0001.parquet, but not in a-test-of-will.txt."""
    labels: set[str] = set()
    for piece in re.split(r"[/.]", _TITLE.sub("", path).lower()):
        words = [word for word in re.findall(r"[^\W\d_]+", piece) if word != "of"]
        labels.update(words[:1], words[-1:])
    return labels
