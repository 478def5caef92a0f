"""The fields of a condition that no record of a file has. Each unit notes them, and the driver joins the notes."""

from msgspec import Struct

from lmshard.errors import did_you_mean
from lmshard.options.condition.tree import Field, quoted
from lmshard.sources.batches import BrokenFile

MOST_NAMES = 50
_LIKENESS = 0.6


class Lacking(Struct, frozen=True, array_like=True):
    """Of some records, at least one."""

    fields: list[str]  # of the condition, that none of them has
    present: list[str]  # the fields that they do have, if any is lacking

    def cause(self, subject: str = "no record") -> str:
        return f"{subject} has the field {self.fields[0]!r} that --where names. {listed(self.present)}"

    def remedy(self) -> str:
        field = self.fields[0]
        spelled = {str(Field(name.strip())): name.strip() for name in self.present}
        nested = [spelling for spelling, name in spelled.items() if name.endswith(f".{field}")]
        guess = did_you_mean(field, nested) or did_you_mean(field, spelled, _LIKENESS)
        return f"{guess} If it is meant as text, write {quoted(field)}; otherwise correct --where".lstrip()


class LacksFields(BrokenFile):
    """The file's schema says so, and no record need be read."""

    def __init__(self, lacking: Lacking) -> None:
        super().__init__(f"{lacking.cause()}. {lacking.remedy()}")
        self.lacking = lacking


def listed(names: list[str]) -> str:
    return f"Its fields are: {', '.join(names or ['none'])}"


def joined(first: Lacking | None, second: Lacking | None) -> Lacking | None:
    """None stands for no records."""
    if first is None or second is None:
        return first or second
    fields = [field for field in first.fields if field in second.fields]
    present = list(dict.fromkeys(first.present + second.present)) if fields else []
    return Lacking(fields, present[:MOST_NAMES])
