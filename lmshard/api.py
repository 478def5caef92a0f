"""The commands as Python functions, and the process that runs them. docs/commands.md is their manual.

A job's driver forks, handles signals, sets environment variables and configures libraries. None of that is safe in a
notebook, in a thread, or after torch or a tokenizer has started threads. So each call starts a fresh interpreter, sends
it the options through a pipe, and relays the progress, warnings and result that come back.
"""

import dataclasses
import inspect
import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from lmshard.display import Observer, ProgressDisplay
from lmshard.errors import LmshardError, PipeInterrupted, clean, counted, did_you_mean, explain, warn
from lmshard.inputs import memory
from lmshard.interpreter import python_command
from lmshard.jobs.perform import Result, perform
from lmshard.options.commands import (
    AnnotateOptions,
    ExportOptions,
    FindOptions,
    PackOptions,
    ReportOptions,
    RunOptions,
    SelectOptions,
    TokenizeOptions,
    VerifyOptions,
)
from lmshard.options.config import gather
from lmshard.options.declare import Option, Options
from lmshard.options.values import Inputs, Switch
from lmshard.read.dataset import Dataset, require_still_in_place
from lmshard.read.exclude import read_exclusions
from lmshard.runner.process import (
    INTERRUPTS,
    LIBRARY_SETTINGS,
    become_driver,
    download_quietly,
    end_with_parent,
    how_it_ended,
    interrupts_held,
)
from lmshard.storage import PathLike, locate, path_or_url
from lmshard.storage.connection import report_outages_to

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)
_T = TypeVar("_T", bound=Options)
_J = TypeVar("_J", bound=ReportOptions)
_Datasets = PathLike | Dataset | Iterable[PathLike | Dataset]
_Child = subprocess.Popen[bytes]

_PROBLEMS_SHOWN = 20
_DESCRIPTOR_PATH = re.compile(r"@?/(?:dev|proc/self)/fd/(\d+)")
_FLAG = re.compile(r"(?<![\w/=-])--[a-z][a-z-]*")
_INPUT_KEYWORDS = ("inputs", "val_input", "overlap")
_POLL_SECONDS = 0.25


class _Function(Protocol[_P, _R]):
    """What a type checker sees of a function: its keywords are the fields of its options class."""

    @overload
    def __call__(self, *paths: Any, dry_run: Literal[True], **keywords: Any) -> Any: ...
    @overload
    def __call__(self, *paths: Any, detach: Literal[True], **keywords: Any) -> Any: ...
    @overload
    def __call__(
        self, source: _Datasets | None = None, out: PathLike | None = None, /, *_: _P.args, **keywords: _P.kwargs
    ) -> _R: ...


def _takes(command: Callable[_P, Options]) -> Callable[[Callable[..., _R]], _Function[_P, _R]]:
    """Make a command's options known to type checkers as a function's keywords, and list them in its docstring."""

    def decorate(function: Callable[..., _R]) -> _Function[_P, _R]:
        keywords = _keywords(cast(type[Options], command))
        lines = [f"{name}: {option.description}" for name, option in keywords.items()]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
        return function

    return decorate


def _keywords(command: type[Options]) -> dict[str, Option]:
    """All options but `json`: the result is a Python object already."""
    return {name: option for name, option in command.declared().items() if name != "json"}


@_takes(TokenizeOptions)
def tokenize(inputs: Inputs | None = None, out: PathLike | None = None, **keywords: Any) -> Dataset:
    """Turn a corpus into token shards, and return the dataset as `lmshard.open` does. The same call resumes.

    `inputs` is a name or a list of names, or the data: a `datasets` dataset, a table, or an iterable of texts or
    records. Strings are names if the first could be one, so records are the surest way to give texts. A run on data
    that has no length, such as a generator's, cannot resume.

    With `dry_run` the result is the prediction, as a dict. With `detach` it is a list of the Slurm jobs' ids.
    """
    options, result = _perform_on_inputs(TokenizeOptions, inputs=inputs, out=out, **keywords)
    return cast(Dataset, result if options.dry_run else _dataset_or_jobs(result))


@_takes(SelectOptions)
def select(datasets: Any = None, out: PathLike | None = None, **keywords: Any) -> Dataset:
    """Copy chosen documents of some datasets to a new one, and return that. The same call resumes.

    Each of `datasets` is a path, an open dataset, or a part: a dict with `dataset`, and any of `name`, `exclude`,
    `where`, `sample`, `sample_docs`, `sample_tokens` and `repeat`. With `detach` the result is the Slurm jobs' ids.
    """
    if isinstance(datasets, Dataset | Mapping):
        datasets = [datasets]
    if isinstance(datasets, list | tuple):
        datasets = [_plain(part if isinstance(part, Mapping) else {"dataset": part}) for part in datasets]
    options = _options(SelectOptions, datasets=datasets, out=out, **keywords)
    return cast(Dataset, _dataset_or_jobs(_perform_in_child(options)))


@_takes(AnnotateOptions)
def annotate(dataset: PathLike | Dataset, inputs: Inputs, **keywords: Any) -> Result:
    """Give a dataset's documents the other columns of a table, which is joined `on` a key.

    It returns what `lmshard annotate --json` prints. `as_` stands for --as.
    """
    return _perform_on_inputs(AnnotateOptions, dataset=dataset, inputs=inputs, **keywords)[1]


@_takes(PackOptions)
def pack(dataset: PathLike | Dataset | None = None, out: PathLike | None = None, **keywords: Any) -> Dataset:
    """Make rows of `seq_len` tokens of a dataset's documents, and return the packed dataset. The same call resumes.

    With `dry_run` the result is a list of each strategy's report. With `detach` it is a list of the Slurm jobs' ids.
    """
    options = _options(PackOptions, dataset=dataset, out=out, **keywords)
    result = _perform_in_child(options)
    return cast(Dataset, result["strategies"] if options.dry_run else _dataset_or_jobs(result))


@_takes(ExportOptions)
def export(dataset: PathLike | Dataset, out: PathLike, **keywords: Any) -> list[Any]:
    """Write a dataset in another trainer's `format`, and return each file's Path, or its URL as a string."""
    options = _options(ExportOptions, dataset=dataset, out=out, **keywords)
    folder = locate(options.out)
    return [path_or_url(folder / name) for name in _perform_in_child(options)["files"]]


@_takes(VerifyOptions)
def verify(dataset: PathLike | Dataset, **keywords: Any) -> Result:
    """Check checksums, counts, ids and boundaries. Raises LmshardError, naming each damaged file.

    Otherwise it returns what `lmshard verify --json` prints.
    """
    result = _perform_in_child(_options(VerifyOptions, dataset=dataset, **keywords))
    if problems := result["problems"]:
        heading = f"{result['path']} has {counted(len(problems), 'problem')}. Restore these files, or overwrite it."
        lines = [heading, *problems[:_PROBLEMS_SHOWN]]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"and {len(problems) - _PROBLEMS_SHOWN:,} more, which `lmshard verify` lists")
        raise LmshardError("\n  ".join(lines))
    return result


@_takes(FindOptions)
def find(dataset: _Datasets, out: PathLike | None = None, **keywords: Any) -> Result:
    """Find the documents that hold a `text` verbatim, `overlap` a test set, or have fields that meet `where`.

    `dataset` may be a list. It returns what `lmshard find --json` prints, and writes all hits to `out` as an
    exclusion list.
    """
    if isinstance(dataset, Iterable) and not isinstance(dataset, str | bytes | Mapping | set | frozenset):
        dataset = list(map(_path_of, dataset))
    return _perform_on_inputs(FindOptions, dataset=dataset, out=out, **keywords)[1]


def _options(command: type[_T], /, **given: Any) -> _T:
    """A call's checked options."""
    known = _keywords(command)
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known, likeness=0.7)
            if name.startswith("no_") and name[3:] in known and isinstance(known[name[3:]].value, Switch):
                hint = f"Pass {name[3:]}=False."
            raise TypeError(f"{command.command_name()}() got an unexpected keyword argument {name!r}. {hint}".strip())
    with _errors_with_keywords(command):
        return gather(command, _plain(given), lambda message: warn(_with_keywords(message, command)))


def _with_keywords(message: str, command: type[Options]) -> str:
    """A job's message names flags, as callers were promised that it would. This adds the keyword for each."""
    keywords = {}
    for name, option in _keywords(command).items():
        keywords[option.flag] = f"{name}=True" if isinstance(option.value, Switch) else f"{name}=..."
        if isinstance(option.value, Switch):
            keywords[f"--no-{option.flag[2:]}"] = f"{name}=False"
    named = dict.fromkeys(keywords[flag] for flag in _FLAG.findall(message) if flag in keywords)
    return f"{message} (In Python: {', '.join(named)})" if named else message


@contextmanager
def _errors_with_keywords(command: type[Options]) -> Iterator[None]:
    try:
        yield
    except LmshardError as error:
        error.args = (_with_keywords(str(error), command),)
        raise


def _perform_on_inputs(command: type[_J], /, **given: Any) -> tuple[_J, Result]:
    """For a command that reads inputs, any of which may be data in this process."""
    may_be_deleted = bool(given.get("append") or given.get("config"))
    given |= {name: memory.names_or_data(given[name], may_be_deleted) for name in _INPUT_KEYWORDS if name in given}
    data = {name: value for name, value in given.items() if isinstance(value, memory.Data)}
    options = _options(command, **given | {name: each.name for name, each in data.items()})
    if data and getattr(options, "executor", "local") != "local":
        raise LmshardError("A cluster cannot see what is in this process. Save the data where it can, and name that.")
    chunks: Iterable[bytes] = ()
    if command is TokenizeOptions and "inputs" in data and not data["inputs"].has_length:
        chunks = data.pop("inputs").chunks()
    with memory.remedy_for_texts(given.get(name) for name in _INPUT_KEYWORDS), ExitStack() as stack:
        files = {name: stack.enter_context(tempfile.TemporaryFile(dir=_disk_of(options))) for name in data}
        copies: Any = {name: _copy(data[name], file, options.quiet) for name, file in files.items()}
        descriptors = [file.fileno() for file in files.values()]
        return options, _perform_in_child(dataclasses.replace(options, **copies), chunks, descriptors)


def _disk_of(options: ReportOptions) -> Path | None:
    """A folder at or above what the job writes, since the temporary one may be small, or in memory."""
    written = getattr(options, "out", None) or getattr(options, "dataset", None)
    if not isinstance(written, str) or "://" in written:
        return None
    path = Path(os.path.abspath(os.path.expanduser(written)))
    return next((folder for folder in (path, *path.parents) if folder.is_dir() and os.access(folder, os.W_OK)), None)


def _copy(data: memory.Data, file: IO[bytes], quiet: bool) -> str:
    display = ProgressDisplay(quiet)
    display.begin("copy", 1, 0, data.length, 0)
    try:
        argument = data.copy_to(file, lambda rows: display.advance(rows, 0))
        display.advance(data.length, 0)
        return argument
    finally:
        display.end(failed=False)


def _plain(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """An open dataset or a list to exclude becomes plain data, which a pipe can carry."""
    given = dict(keywords)
    if "dataset" in given:
        given["dataset"] = _path_of(given["dataset"])
    if not isinstance(given.get("exclude"), str | os.PathLike | None):
        given["exclude"] = read_exclusions(given["exclude"]).plain_items()
    return given


def _path_of(dataset: PathLike | Dataset) -> PathLike:
    if not isinstance(dataset, Dataset):
        return dataset
    require_still_in_place(dataset)
    return dataset.location.pinned


def _dataset_or_jobs(result: Result) -> Dataset | list[str]:
    return list(result["slurm_jobs"]) if result["state"] == "submitted" else Dataset(result["path"])


# The caller's end of the pipe.


def _perform_in_child(options: ReportOptions, chunks: Iterable[bytes] = (), descriptors: Iterable[int] = ()) -> Result:
    """The child may ask for the `chunks` of an input, and inherits the `descriptors` of others."""
    options = _with_callers_ray(options)
    ours, theirs = Pipe()
    command, variables = python_command("lmshard.api:main", str(theirs.fileno()), str(os.getpid()))
    environment = os.environ | variables | LIBRARY_SETTINGS
    display = ProgressDisplay(options.quiet)
    inherited = [theirs.fileno(), *descriptors, *_descriptors(options)]
    child = None
    try:
        with theirs, interrupts_held():
            child = subprocess.Popen(command, env=environment, pass_fds=inherited)
        with suppress(OSError):  # if it has died already, _receive says how
            ours.send(options)
        outcome = _listen(child, ours, display, iter(chunks), type(options))
    except BaseException:
        if child:
            child.terminate()  # which it takes as Ctrl-C: it cancels its cluster jobs and keeps what is done
        display.end(failed=True)
        raise
    finally:
        ours.close()
        if child:
            _wait_for(child)
    if isinstance(outcome, Exception):
        with _errors_with_keywords(type(options)):
            raise outcome
    return outcome


def _listen(
    child: _Child, pipe: Connection, display: ProgressDisplay, chunks: Iterator[bytes], command: type[Options]
) -> Result | Exception:
    """Relay events until the job's result, or its error."""
    while True:
        event, arguments = _receive(child, pipe)
        if event == "outcome":
            outcome: Result | Exception = arguments[0]
            return outcome
        if event == "warn":
            with display.paused():
                warn(_with_keywords(arguments[0], command))
        elif event == "more":  # so the caller's iterator runs in the caller's thread, and its errors stop the job
            chunk = next(chunks, b"")
            with suppress(OSError):
                pipe.send_bytes(chunk)
        else:  # another of Observer's methods
            getattr(display, event)(*arguments)


def _receive(child: _Child, pipe: Connection) -> tuple[str, tuple[Any, ...]]:
    with suppress(EOFError, OSError):
        # A process that another thread has forked may hold the child's end open, so watch the child as well.
        while not pipe.poll(_POLL_SECONDS) and child.poll() is None:
            pass
        if pipe.poll():
            event, arguments = pipe.recv()
            return event, arguments
    raise LmshardError(f"The process that ran the job {how_it_ended(child.wait())}. Make the same call again.")


def _wait_for(child: _Child) -> None:
    try:
        child.wait()
    except BaseException:  # a second Ctrl-C
        child.kill()
        child.wait()
        raise


def _descriptors(options: ReportOptions) -> list[int]:
    """Those of the caller's open files that are named as inputs, like /dev/fd/63."""
    inputs: tuple[str, ...] = ()
    if isinstance(options, TokenizeOptions):
        inputs = (*options.inputs, *options.val_input)
    elif isinstance(options, AnnotateOptions):
        inputs = options.inputs
    elif isinstance(options, FindOptions):
        inputs = options.overlap
    matches = (_DESCRIPTOR_PATH.fullmatch(text) for text in inputs)
    return [int(match[1]) for match in matches if match and os.path.exists(match[0].lstrip("@"))]


def _with_callers_ray(options: ReportOptions) -> ReportOptions:
    """A caller that has joined a Ray cluster means that one."""
    ray = sys.modules.get("ray")
    wants_some_ray = isinstance(options, RunOptions) and options.executor == "ray" and not options.ray_address
    if wants_some_ray and ray is not None and ray.is_initialized():
        address: Any = {"ray_address": ray.get_runtime_context().gcs_address}
        return dataclasses.replace(options, **address)
    return options


# The child's end of the pipe.


class _Sender(Observer):
    """Passes each event on to the caller's display."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def send(self, event: str, *arguments: object) -> None:
        with suppress(OSError):  # the caller has stopped listening, and has told us to end
            self._pipe.send((event, arguments))

    def more(self) -> bytes:
        """An input ends only when the caller says so, and never because the caller has died."""
        self.send("more")
        return self._pipe.recv_bytes()

    def warn(self, message: str) -> None:
        self.send("warn", message)

    def begin(self, stage: str, tasks: int, reused: int, weight: int, weight_done: int) -> None:
        self.send("begin", stage, tasks, reused, weight, weight_done)

    def advance(self, weight_done: int, tokens: int) -> None:
        self.send("advance", weight_done, tokens)

    def end(self, failed: bool) -> None:
        self.send("end", failed)


def main(descriptor: str, caller: str) -> None:
    """The child's entry point. It starts with interrupts blocked."""
    become_driver()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C means is for the caller to decide
    end_with_parent(signal.SIGTERM)
    if os.getppid() != int(caller):  # it died before we asked to be told
        return
    pipe = Connection(int(descriptor))
    os.set_inheritable(pipe.fileno(), False)
    sender = _Sender(pipe)
    report_outages_to(sender.warn)
    memory.ask_caller = sender.more
    try:
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
            outcome = _result_or_error(pipe, sender)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # nothing is left to interrupt
    except PipeInterrupted:
        outcome = LmshardError("The job was stopped by SIGTERM. It read a pipe, so it must start again.")
    except KeyboardInterrupt:
        outcome = LmshardError("The job was stopped by SIGTERM. Make the same call again, to resume.")
    sender.send("outcome", outcome)


def _result_or_error(pipe: Connection, sender: _Sender) -> Result | Exception:
    try:
        options = pipe.recv()
        if options.quiet:
            download_quietly()
        return perform(options, sender)
    except LmshardError as error:
        return LmshardError(str(error))
    except OSError as error:
        return explain(error)
    except Exception:
        return RuntimeError(clean(f"lmshard failed:\n{traceback.format_exc()}"))
