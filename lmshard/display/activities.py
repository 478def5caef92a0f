"""What each stage does, in words. A stage's own name is for files and for `--json`."""

_ACTIVITIES = {
    # tokenize
    "plan": "planning",
    "digest": "reading validation",
    "encode": "tokenizing",
    "encode-val": "tokenizing validation",
    "sample": "choosing validation",
    "copies": "counting copies",
    "shuffle": "shuffling",
    "assemble": "writing shards",
    # pack
    "check": "checking the dataset",
    "count": "counting exclusions",
    "write": "writing output",
    # find, export and verify
    "sort": "sorting the index",
    "search": "searching",
    "export": "exporting",
    "verify": "verifying",
}
# --dedup has these three stages in each of its rounds, whatever the round is called.
_DEDUP_STEPS = {"hash": "hashing documents", "compare": "finding copies", "sift": "removing copies"}


def activity(stage: str) -> str:
    """A stage that has no words keeps its name."""
    if stage in _ACTIVITIES:
        return _ACTIVITIES[stage]
    name, _, step = stage.rpartition("-")
    if step in _DEDUP_STEPS:
        return _DEDUP_STEPS[step]
    if name in _ACTIVITIES and step.isdecimal():  # passes are numbered from 0, and most runs have only one
        return _ACTIVITIES[name] if step == "0" else f"{_ACTIVITIES[name]}, pass {int(step) + 1}"
    return stage
