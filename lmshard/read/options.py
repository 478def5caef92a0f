"""What a loader is asked for, checked once."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, Union, cast

from lmshard.errors import LmshardError, did_you_mean, keyword
from lmshard.options.values import Count, Length
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import ExclusionList
from lmshard.storage import PathLike

if TYPE_CHECKING:
    from lmshard.read.plan import Plan

Weights = Mapping[str, float] | Mapping[PathLike, float] | Mapping[Dataset, float]
Data = Union[PathLike, Dataset, Weights, "Plan"]
_Init = TypeVar("_Init", bound=Callable[..., None])

_KEYWORDS_ELSEWHERE = {
    **dict.fromkeys(("device", "prefetch"), "lmshard.torch.Loader takes that."),
    **dict.fromkeys(("num_workers", "pin_memory"), "Leave it out: lmshard.torch.Loader reads ahead by itself."),
}


@dataclass(frozen=True)
class SampleOptions:
    """All that decides which samples there are, their order and their fields. It is the same on every rank."""

    data: Data
    seq_len: int | None = None
    seed: int = 42
    split: str = "train"
    epochs: int | None = None
    shuffle: bool | str = True
    max_samples: int | None = None
    isolate_documents: bool | None = None
    fields: Sequence[str] | None = None
    max_samples_per_source: int | None = None
    exclude: ExclusionList | None = None

    def __post_init__(self) -> None:
        if self.shuffle not in (True, False, "blocks"):
            raise LmshardError(f"shuffle must be True, False or 'blocks', not {self.shuffle!r}.")
        if isinstance(self.data, Mapping):
            self._check_mixture(self.data)
        elif isinstance(self.data, list | tuple | set):
            raise LmshardError("To mix datasets, give each a weight in a dict, as in {'web': 3, 'code': 1}.")
        self._keep("seed", whole_number("seed", self.seed, least=None))
        if isinstance(self.seq_len, str):
            try:
                self._keep("seq_len", Length().check(self.seq_len))
            except ValueError as error:
                raise LmshardError(f"seq_len {error}") from None
        for name, least in (("seq_len", 1), ("epochs", 1), ("max_samples", 0), ("max_samples_per_source", 1)):
            if getattr(self, name) is not None:
                self._keep(name, whole_number(name, getattr(self, name), least))
        if self.max_samples_per_source is not None and self.split != "val":
            raise LmshardError(
                f"{keyword('max_samples_per_source')} is for {keyword('split', 'val')}. In training, the weights share "
                "out samples."
            )
        if self.split == "val" and self.epochs not in (None, 1):
            raise LmshardError(
                f"{keyword('split', 'val')} is one pass, and so takes no {keyword('epochs', self.epochs)}. Leave it "
                "out: each loop starts again."
            )
        if self.fields is not None:
            self._keep("fields", (self.fields,) if isinstance(self.fields, str) else tuple(self.fields))

    def _check_mixture(self, weights: Weights) -> None:
        if not weights:
            raise LmshardError("The mixture is empty. Give at least one path and weight.")
        if isinstance(weights.get("stages"), list):  # type: ignore[call-overload]
            raise LmshardError("This dict is a plan, and not the weights of a mixture. Pass lmshard.Plan(...) of it.")
        if len(weights) > 1 and self.epochs is not None:
            raise LmshardError(
                f"A mixture has no epochs: each source runs through its own. Use {keyword('max_samples')} to end it."
            )
        self._keep("data", dict(weights.items()))  # the caller may go on to change theirs

    def _keep(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def order(self) -> bool | str:
        """`shuffle` as it takes effect: validation is always read in order."""
        if self.split == "val":
            return False
        return "blocks" if self.shuffle == "blocks" else bool(self.shuffle)


def explaining_keywords(init: _Init) -> _Init:
    """For a constructor. Python's error for a wrong keyword would name a base class, and no remedy."""
    taken = inspect.signature(init).parameters

    @functools.wraps(init)
    def checked(self: object, *args: Any, **keywords: Any) -> None:
        for name in keywords:
            if name not in taken:
                known = {*taken, *inspect.signature(type(self)).parameters} - {"self", "args", "kwargs"}
                hint = _KEYWORDS_ELSEWHERE.get(name) or did_you_mean(name, known, likeness=0.7)
                raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}. {hint}".strip())
        init(self, *args, **keywords)

    return cast(_Init, checked)


def token_count(given: float | str) -> int:
    """From 300e9, 300_000_000_000 or "300B"."""
    try:
        return Count(0).check(given if isinstance(given, str) else int(given))
    except (ValueError, TypeError, OverflowError):
        raise LmshardError(f"tokens must be a count such as 300e9 or '300B', not {given!r}.") from None


def whole_number(name: str, value: int, least: int | None = 1, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise LmshardError(f"{name} must be a whole number, not {value!r}.") from None
    if least is not None and number < least:
        raise LmshardError(f"{keyword(name)} must be {least} or more, not {number}.")
    if most is not None and number > most:
        raise LmshardError(f"{keyword(name)} must be {most} or less, not {number}.")
    return number
