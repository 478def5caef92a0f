"""Every command's options, each declared once. declare.py says how."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from lmshard.errors import LmshardError, did_you_mean
from lmshard.format.columns import refuse_reserved
from lmshard.format.layout import MANIFEST, InputKind, KindName
from lmshard.options.declare import OptionError, Options, Parsed, flag_of, option, options_class
from lmshard.options.values import (
    Amount,
    Count,
    CountOrShare,
    Exclude,
    Expression,
    Fraction,
    Inputs,
    Length,
    Names,
    Numbers,
    OneOf,
    Order,
    Parts,
    Separator,
    Share,
    Switch,
    Text,
    TextEncoding,
    TextOrItems,
    Texts,
    Whole,
)
from lmshard.storage import Location, PathLike, locate

ExecutorName = Literal["local", "slurm", "ray"]
EngineName = Literal["auto", "reference"]
InputFormat = Literal["jsonl", "json", "csv", "tsv", "tsv-unquoted", "text"]
SpecialTokens = Literal["text", "parse"]
TrainOn = Literal["assistant", "last", "all"]
AnswerAs = Literal["index", "number", "letter", "label", "text"]
ValFrom = Literal["sample", "head"]
OnError = Literal["fail", "skip"]
Strategy = Literal["best-fit", "greedy", "pad", "concat"]
Overlong = Literal["split", "truncate", "drop"]
ExportFormat = Literal["megatron", "llmc", "datatrove", "nanotron", "olmo", "parquet"]
SplitName = Literal["train", "val"]
FileOrItems = str | tuple[dict[str, Any], ...]
_Kind = TypeVar("_Kind", bound=InputKind)

CONTINUATION_COMMAND = "carry-on"  # the hidden command by which Slurm continues a detached run
FIND_COMMAND = "find"
LONGEST_NGRAM = 1000
# Only one kind of test record takes these options of `find`, so giving one chooses that kind.
OPTIONS_OF_KIND: dict[KindName, tuple[str, ...]] = {
    "text": ("text_field", "separator"),
    "chat": ("messages_field", "prompt_field", "completion_field"),
    "choice": ("question_field", "choices_field"),
}
_ONLY_FOR_OVERLAP = (
    *("ngram", "kind", "format", "encoding", "context_field", "subset", "split", "revision", "download", "on_error"),
    *(name for names in OPTIONS_OF_KIND.values() for name in names),
)
SAMPLE_OPTIONS = ("sample", "sample_docs", "sample_tokens")
_OF_A_PART = ("exclude", "where", *SAMPLE_OPTIONS, "repeat")  # the options of `select` that each part may set
_SEED = Whole(-(2**63), 2**63 - 1)
_DATASET_HELP = "What `tokenize`, `select` or `pack` wrote."
_EXCLUDE_HELP = 'Documents to leave out, as JSON Lines of {"source": ..., "row": ...}.'
_DATASET_OR_PLAN_HELP = f"{_DATASET_HELP} Or a plan, as a .yaml or .json file."
_PLAN_STATE_HELP = "The latest state of the plan's run, as JSON. It says what each source held when the run began."
_LOADER_HELP = "As the loader had it."


class _OpenDataset(Protocol):
    """`lmshard.Dataset`, which lies in a higher layer. api.py passes on its location."""

    @property
    def location(self) -> Location: ...


@options_class
class ReportOptions(Options):
    """Those of a job that reports its progress."""

    quiet: bool = option(Switch(), False, "Print only warnings and errors.", letter="q")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (out := getattr(self, "out", None)) and out.lower().startswith("hf://"):  # before anything is fetched
            from lmshard.storage.hub import refuse_output

            refuse_output(out)


@options_class
class RunOptions(ReportOptions):
    """Where and how a resumable job runs. None of this changes the bytes."""

    out: Parsed[PathLike, str | None] = option(
        Text("FOLDER"),
        None,
        "The folder, or store's URL, to write to.  [required, except for a dry run]",
        letter="o",
        under="output",
    )
    workers: int | None = option(Whole(1), None, "Tasks at once.", otherwise="the usable cores", under="run")
    executor: ExecutorName = option(OneOf(ExecutorName), "local", "What runs the tasks.", under="run")
    slurm_partition: str | None = option(Text(), None, "The partition of each job.", under="run")
    slurm_account: str | None = option(Text(), None, "The account that each job is charged to.", under="run")
    slurm_time: str | None = option(Text("TIME"), None, "Time limit of each job, as sbatch takes it.", under="run")
    slurm_mem: str | None = option(Text("SIZE"), None, "Memory of each job, as sbatch takes it.", under="run")
    slurm_cpus: int | None = option(Whole(1), None, "CPUs, and so workers, of each job.", under="run")
    slurm_concurrency: int | None = option(Whole(1), None, "Jobs running at once.", under="run")
    slurm_array_size: int | None = option(
        Whole(1), None, "Jobs in one array, running or queued.", otherwise="as many as the site allows", under="run"
    )
    slurm_option: Parsed[Iterable[str], tuple[str, ...]] = option(
        Texts("OPTION"), (), "More for sbatch: --slurm-option=--qos=low", under="run"
    )
    detach: bool = option(Switch(), False, "Hand the whole run to Slurm, and return.", under="run")
    ray_address: str | None = option(
        Text("ADDRESS"),
        None,
        "The Ray cluster to join.",
        otherwise="RAY_ADDRESS, else a cluster on this machine",
        under="run",
    )
    overwrite: bool = option(
        Switch(), False, "Remove what lmshard wrote in the folder, and start again.", under="output"
    )
    dry_run: bool = option(Switch(), False, "Predict the result, and write nothing.", under="output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.detach and self.executor != "slurm" and not self.dry_run:
            raise LmshardError("--detach hands the run to Slurm. Add --executor slurm, or leave it out.")
        self._require_utf8()

    def _require_utf8(self) -> None:
        """Options travel to the workers as JSON. Paths that only the driver opens need not."""
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if not isinstance(value, str) or (name in ("tokenizer", "chat_template") and not self.detach):
                continue
            text = str(locate(value)) if name in ("out", "dataset") else value
            try:
                text.encode()
            except UnicodeEncodeError:
                raise LmshardError(f"{declared.flag} is {text!a}, which is not valid UTF-8. Choose another.") from None

    @property
    def target(self) -> Location:
        """OUT, which only a dry run may lack."""
        assert self.out
        return locate(self.out)


@dataclass(frozen=True)
class Sizes:
    """How work is divided. None of this changes the bytes; tests shrink it to reach what only size reaches."""

    unit_bytes: int | None = None  # None: from the corpus and the workers
    block_bytes: int | None = None  # of a file that is read from the front. None: from where it lies, and the workers
    part_tokens: int = 32 << 20
    part_documents: int = 1 << 19
    run_tokens: int = 64 << 20  # that one shuffle task sorts
    fan_in: int = 128  # runs that one shuffle task reads
    group_documents: int = 4 << 20  # that one task of --dedup sorts
    direct_runs: int = 8  # a corpus of up to this many runs is shuffled in one pass


@options_class
class ShardingOptions(RunOptions):
    shard_tokens: Parsed[Amount, int] = option(Count(), "100M", "Tokens in a shard, about.", under="shards")
    seed: int = option(
        _SEED, 42, "Seeds the validation sample and the shuffle; in pack, the order of best-fit's rows.", under="shards"
    )
    append: bool = option(
        Switch(negatable=True), False, "Add what OUT does not hold yet, with OUT's own options.", under="output"
    )
    config: Parsed[PathLike, str | None] = option(
        Text("FILE"), None, "A YAML file of these options. Those given here override it.", under="output"
    )
    given: tuple[str, ...] = ()  # the options that a flag, keyword or config named; an append takes the rest from OUT

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.out and not self.dry_run:
            raise OptionError("Missing option -o / --out: the folder to write to.")
        if self.append and self.overwrite:
            raise LmshardError(
                "--append keeps what OUT holds, and --overwrite removes it. Leave one out; --no-append overrides a "
                "config file."
            )


@options_class
class DocumentOptions(ShardingOptions):
    """Those of a job that writes a dataset of whole documents."""

    dedup: bool = option(
        Switch(negatable=True), False, "Keep only the first of each set of equal documents.", under="documents"
    )
    min_shard_tokens: Parsed[Amount, int] = option(
        Count(0), 0, "A last training shard with fewer joins the one before.", under="shards"
    )
    shuffle: bool = option(Switch(negatable=True), False, "Shuffle all the training documents.", under="shards")
    sizes: Sizes = Sizes()


@options_class
class RecordOptions(Options):
    """How records are read: those of a corpus, or of a test set."""

    text_field: str | None = option(
        Text(),
        None,
        "The field that holds the text. Dots reach nested fields.",
        otherwise="text, else content",
        under="input",
    )
    encoding: str | None = option(
        TextEncoding(), None, "The encoding of files with no byte-order mark.", otherwise="utf-8", under="input"
    )
    messages_field: str | None = option(
        Text(), None, "The field that holds the messages.", otherwise="messages, else conversations", under="chat"
    )
    prompt_field: str | None = option(
        Text(), None, "The field that holds the prompt.", otherwise="prompt, or instruction", under="chat"
    )
    completion_field: str | None = option(
        Text(), None, "The field that holds the completion.", otherwise="completion, output or response", under="chat"
    )
    context_field: str | None = option(
        Text(),
        None,
        "A passage that goes with the prompt or question.",
        otherwise="context, if there is one",
        under="chat",
    )
    question_field: str = option(Text(), "question", "The field that holds the question.", under="choice")
    choices_field: str = option(Text(), "choices", "The field that holds the choices.", under="choice")

    def implied_kind(self, named: _Kind | None, own_options: Mapping[_Kind, tuple[str, ...]]) -> _Kind | None:
        """What --kind says, or what a flag implies that only one kind takes."""
        for kind, names in own_options.items():
            for name in filter(self.is_set, names):
                named = named or kind
                if named != kind:
                    raise LmshardError(f"{flag_of(name)} is for {kind} records, and these are {named}. Leave it out.")
        return named


@options_class
class TokenizeOptions(RecordOptions, DocumentOptions):
    inputs: Parsed[Inputs, tuple[str, ...]] = option(
        Texts("INPUT..."), help="Files, folders, globs, URLs or hub names.", positional=True
    )
    tokenizer: Parsed[PathLike, str] = option(
        Text(),
        "openai-community/gpt2",
        "A hub name, a folder, a tokenizer.json, a tiktoken rank file, a tekken.json or a SentencePiece model.",
        under="tokenizer",
    )
    trust_remote_code: bool = option(
        Switch(), False, "Let the tokenizer's repository run its own code.", under="tokenizer"
    )
    engine: EngineName = option(
        OneOf(EngineName),
        "auto",
        "auto takes the fast engine if it matches the reference. Both give the same bytes.",
        under="tokenizer",
    )
    kind: InputKind | None = option(
        OneOf(InputKind), None, "What a record is.", otherwise="from its fields", under="input"
    )
    format: InputFormat | None = option(
        OneOf(InputFormat), None, "The format of the files.", otherwise="from the extension", under="input"
    )
    separator: str | None = option(
        Separator(), None, "Between the documents of a plain text file; in a shell, \\n is a newline.", under="input"
    )
    eos: bool | None = option(
        Switch(negatable=True), None, "End each document with EOS.", otherwise="yes", under="tokenizer"
    )
    bos: bool | None = option(
        Switch(negatable=True),
        None,
        "Begin each document with BOS.",
        otherwise="if the tokenizer adds one",
        under="tokenizer",
    )
    eos_token: str | None = option(
        Text("TOKEN"), None, "The token to use as EOS.", otherwise="the tokenizer's", under="tokenizer"
    )
    bos_token: str | None = option(
        Text("TOKEN"), None, "The token to use as BOS.", otherwise="the tokenizer's", under="tokenizer"
    )
    special_tokens: SpecialTokens = option(
        OneOf(SpecialTokens), "text", "What a special token becomes when a document spells it.", under="tokenizer"
    )
    chat_template: Parsed[PathLike, str | None] = option(
        Text("FILE"), None, "A Jinja template.", otherwise="the tokenizer's", under="chat"
    )
    train_on: TrainOn | None = option(
        OneOf(TrainOn), None, "What the loss mask covers.", otherwise="assistant", under="chat"
    )
    per_turn: bool = option(
        Switch(),
        False,
        "Train each turn in the context that the model had then, repeating that if need be.",
        under="chat",
    )
    answer_field: str = option(Text(), "answer", "The field that names the right choice.", under="choice")
    answer_as: AnswerAs | None = option(
        OneOf(AnswerAs),
        None,
        "How an answer names its choice; number counts from 1.",
        otherwise="from the answers",
        under="choice",
    )
    subject_field: str = option(Text(), "subject", "The field that holds the subject, if there is one.", under="choice")
    ids_field: str | None = option(Text(), None, "The column of token ids.", otherwise="input_ids", under="input")
    where: str | None = option(
        Expression(), None, "Keep the records for which it is true: \"score >= 3 and lang == 'en'\".", under="documents"
    )
    keep: Parsed[Iterable[str], tuple[str, ...]] = option(
        Names(), (), "Store these fields of each record with its document: id,url,meta.lang.", under="input"
    )
    val_tokens: Parsed[Amount, int | float | None] = option(
        CountOrShare(0),
        None,
        "Tokens for validation, which is shard 0, or a share such as 10%; 0 for none.",
        otherwise="1%, one shard at most",
        under="val",
    )
    val_from: ValFrom = option(
        OneOf(ValFrom),
        "sample",
        "Choose validation by content hash over the whole corpus, or take its first documents.",
        under="val",
    )
    val_input: Parsed[Inputs, tuple[str, ...]] = option(
        Texts("INPUT"), (), "Make shard 0 of these inputs, or this hub split.", under="val"
    )
    skip_docs: Parsed[Amount, int] = option(Count(0), 0, "Pass over the first documents.", under="documents")
    max_docs: Parsed[Amount, int | None] = option(Count(), None, "Stop after so many documents.", under="documents")
    max_tokens: Parsed[Amount, int | None] = option(
        Count(), None, "Stop before the document that would pass so many tokens.", under="documents"
    )
    subset: str | None = option(Text(), None, "The subset of a hub dataset.", under="hub")
    split: str | None = option(Text(), None, "The split of a hub dataset.", otherwise="train", under="hub")
    revision: str | None = option(Text(), None, "A branch, tag or commit of a hub dataset.", under="hub")
    download: bool = option(
        Switch(), False, "Fetch hub files into the standard cache, rather than streaming them.", under="hub"
    )
    on_error: OnError = option(
        OneOf(OnError), "fail", "skip lists each bad record in bad_records.jsonl.", under="input"
    )
    max_errors: Parsed[str, float] = option(
        Share(), "1%", "Fail if more records than this share, or count, are bad or lack the field.", under="input"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.inputs:
            raise OptionError("Missing argument INPUT: the list of inputs is empty, or the iterator is used up.")
        if self.val_input and (self.val_tokens is not None or self.is_set("val_from")):
            raise LmshardError("--val-input makes shard 0 of all those inputs. Leave out --val-tokens and --val-from.")
        for role, wanted, token in (("bos", self.bos, self.bos_token), ("eos", self.eos, self.eos_token)):
            if wanted is False and token is not None:
                raise LmshardError(f"--no-{role} and --{role}-token contradict each other. Leave one out.")


@options_class
class SelectOptions(DocumentOptions):
    datasets: Parsed[Any, tuple[dict[str, Any], ...]] = option(
        Parts("DATASET..."), help="What `tokenize` or `select` wrote.", positional=True
    )
    exclude: Parsed[Exclude, FileOrItems | None] = option(TextOrItems(), None, _EXCLUDE_HELP, under="documents")
    where: str | None = option(
        Expression(), None, 'Keep the documents for which it is true: "score >= 3 and _tokens > 99".', under="documents"
    )
    sample: Parsed[str, float | None] = option(
        Fraction(), None, "Take this share of the documents, by a seeded hash of their content.", under="documents"
    )
    sample_docs: Parsed[Amount, int | None] = option(Count(), None, "Take so many documents.", under="documents")
    sample_tokens: Parsed[Amount, int | None] = option(
        Count(), None, "Take documents until there are so many tokens.", under="documents"
    )
    repeat: int = option(Whole(1, 10_000), 1, "Write each document so many times.", under="documents")
    out: Parsed[PathLike, str | None] = option(
        Text("FOLDER"), None, "The folder, or store's URL, to write to.  [required]", letter="o", under="output"
    )
    seed: int = option(_SEED, 42, "Seeds the sample and the shuffle.", under="shards")
    append: bool = False  # select has neither flag
    dry_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.datasets:
            raise OptionError("Missing argument DATASET: the list of datasets is empty.")
        object.__setattr__(self, "datasets", tuple(map(self._checked_part, self.datasets)))
        for part in (vars(self), *self.datasets):
            if sum(part.get(name) is not None for name in SAMPLE_OPTIONS) > 1:
                raise OptionError("--sample, --sample-docs and --sample-tokens each set the sample. Give one.")

    def _checked_part(self, given: dict[str, Any]) -> dict[str, Any]:
        values = {name: self.declared()[name].value for name in _OF_A_PART} | {"dataset": Text(), "name": Text()}
        part = {}
        for key, value in given.items():
            if (name := str(key).replace("-", "_")) not in values:
                hint = did_you_mean(name, values) or f"It takes {', '.join(values)}."
                raise OptionError(f"A part has no option {key!r}. {hint}")
            try:
                part[name] = None if value is None else values[name].check(value)
            except ValueError as error:
                raise OptionError(f"Invalid value for a part's {key}: {error}") from None
        if not part.get("dataset"):
            raise OptionError("A part names no dataset. Write it like {dataset: web, repeat: 2}.")
        return part

    @property
    def parts(self) -> list[dict[str, Any]]:
        """Each with the flags' values for what it does not set itself."""
        flags = {name: getattr(self, name) for name in _OF_A_PART}
        no_sample = dict.fromkeys(SAMPLE_OPTIONS)
        parts = [flags | (no_sample if part.keys() & no_sample.keys() else {}) | part for part in self.datasets]
        return [part | {"repeat": part["repeat"] or 1} for part in parts]


@options_class
class AnnotateOptions(ReportOptions):
    dataset: Parsed[PathLike | _OpenDataset, str] = option(Text("DATASET"), help=_DATASET_HELP, positional=True)
    inputs: Parsed[Inputs, tuple[str, ...]] = option(
        Texts("TABLE..."), help="Files, folders, globs or URLs, in any input format.", positional=True
    )
    on: Parsed[Iterable[str], tuple[str, ...]] = option(
        Names(may_be_built_in=True), help="The key. Write id=doc_id if the table has another name for it."
    )
    as_: str | None = option(Text(), None, "Take the table as a list of keys, and set this boolean field.")
    format: InputFormat | None = option(
        OneOf(InputFormat), None, "The format of the table.", otherwise="from the extension"
    )
    encoding: str | None = option(TextEncoding(), None, "That of files with no byte-order mark.", otherwise="utf-8")
    overwrite: bool = option(Switch(), False, "Replace the fields that the dataset has already.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.inputs or not self.on:
            raise OptionError("Name a table, and its key with --on.")
        try:
            refuse_reserved([self.as_ or ""])
        except ValueError as error:
            raise OptionError(f"Invalid value for --as: {error}") from None


@options_class
class PackOptions(ShardingOptions):
    dataset: Parsed[PathLike | _OpenDataset, str] = option(
        Text("DATASET"), help="What `tokenize` or `select` wrote.", positional=True
    )
    seq_len: Parsed[Amount, int | None] = option(
        Length(), None, "Tokens in a row.  [required, except to append]", under="rows"
    )
    strategy: Strategy = option(OneOf(Strategy), "best-fit", "How documents share rows.", under="rows")
    overlong: Overlong | None = option(
        OneOf(Overlong),
        None,
        "For a document longer than a row.",
        otherwise="split for text; else truncate, if that loses at most 1% of the trained tokens",
        under="rows",
    )
    align: int = option(
        Whole(1), 1, "Begin each document at a multiple of this, as context parallelism needs.", under="rows"
    )
    max_docs_per_row: int | None = option(
        Whole(1), None, "A cap, which gives cu_seqlens one shape for torch.compile.", under="rows"
    )
    pad_token: str | None = option(
        Text("TOKEN"),
        None,
        "The token that fills the rest of a row.",
        otherwise="the tokenizer's pad, EOS or BOS",
        under="rows",
    )
    exclude: Parsed[Exclude, FileOrItems | None] = option(TextOrItems(), None, _EXCLUDE_HELP, under="rows")
    group_documents: int = 1 << 20  # that one task plans; no flag, but tests shrink it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seq_len is None and not self.append:
            raise OptionError("Missing option --seq-len.")
        if self.strategy == "concat" and self.overlong not in (None, "split") and not self.dry_run:
            raise LmshardError(
                "--strategy concat cuts the stream wherever a row ends, and loses nothing. Leave out --overlong."
            )
        if self.strategy == "concat" and self.shapes_rows:
            raise LmshardError("--strategy concat keeps no documents apart. Leave out --align and --max-docs-per-row.")
        if self.seq_len and self.seq_len % self.align:
            raise LmshardError(f"--align {self.align} does not divide --seq-len {self.seq_len}. Change one of them.")

    @property
    def shapes_rows(self) -> bool:
        return self.align > 1 or self.max_docs_per_row is not None


@options_class
class ExportOptions(ReportOptions):
    dataset: Parsed[PathLike | _OpenDataset, str] = option(Text("DATASET"), help=_DATASET_HELP, positional=True)
    out: Parsed[PathLike, str] = option(Text("FOLDER"), help="A folder or a store's URL.", letter="o")
    format: ExportFormat = option(OneOf(ExportFormat), help="The trainer's format.")
    exclude: Parsed[Exclude, FileOrItems | None] = option(TextOrItems(), None, _EXCLUDE_HELP)
    overwrite: bool = option(Switch(), False, "Replace an earlier export.")


@options_class
class VerifyOptions(ReportOptions):
    dataset: Parsed[PathLike | _OpenDataset, str] = option(Text("DATASET"), help=_DATASET_HELP, positional=True)
    against_source: Parsed[Amount, int] = option(
        Count(0), 0, "Also tokenize so many sampled source rows again, with the reference."
    )
    seed: int = option(Whole(), 0, "The seed of that sample.")
    workers: int | None = option(Whole(1), None, "Shards at once.", otherwise="the usable cores")


@options_class
class FindOptions(RecordOptions, RunOptions):
    dataset: Parsed[PathLike | _OpenDataset | Iterable[PathLike | _OpenDataset], tuple[str, ...]] = option(
        Texts("DATASET..."), help=f"{_DATASET_HELP} There may be several.", positional=True
    )
    out: Parsed[PathLike, str | None] = option(
        Text("FILE"),
        None,
        "Write all hits here, as an exclusion list.  [required on a cluster]",
        letter="o",
        under="output",
    )
    text: Parsed[Iterable[str], tuple[str, ...]] = option(
        Texts("TEXT"), (), "Find the documents that hold this. Repeat it for any of several.", under="search"
    )
    overlap: Parsed[Inputs, tuple[str, ...]] = option(
        Texts("INPUT"),
        (),
        "Find those that share tokens with this test set: any input of `tokenize`. May be repeated.",
        under="search",
    )
    where: str | None = option(
        Expression(), None, "Find those whose fields meet this condition, or search only those.", under="search"
    )
    ngram: int = option(Whole(1, LONGEST_NGRAM), 13, "How many tokens in a row they must share.", under="search")
    kind: KindName | None = option(
        OneOf(KindName), None, "What a test record is.", otherwise="from its fields", under="input"
    )
    format: InputFormat | None = option(
        OneOf(InputFormat), None, "The format of the test files.", otherwise="from the extension", under="input"
    )
    separator: str | None = option(
        Separator(), None, "Between the records of a plain text file; in a shell, \\n is a newline.", under="input"
    )
    subset: str | None = option(Text(), None, "The subset of a test set on the hub.", under="hub")
    split: str | None = option(Text(), None, "The split of a test set on the hub.", otherwise="test", under="hub")
    revision: str | None = option(Text(), None, "A branch, tag or commit of a test set on the hub.", under="hub")
    download: bool = option(
        Switch(), False, "Fetch hub files into the standard cache, rather than streaming them.", under="hub"
    )
    on_error: OnError = option(
        OneOf(OnError), "fail", "skip goes on though over 1% of the test records are bad.", under="input"
    )
    overwrite: bool = option(
        Switch(), False, "Search again, and replace -o even if find did not write it.", under="output"
    )
    dry_run: bool = False  # find has no such flag
    task_tokens: int | None = None  # that one task searches; no flag, but tests shrink it

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dataset:
            raise OptionError("Missing argument DATASET: the list of datasets is empty.")
        if (self.text and self.overlap) or not (self.text or self.overlap or self.where):
            raise OptionError(
                "Give either --text, with a string to find, or --overlap, with a test set. --where, with a condition "
                "on fields, may stand alone or with one of them."
            )
        if self.out == "-":
            raise OptionError("-o takes the name of a file, such as hits.jsonl, and cannot write to standard output.")
        if not self.out and self.executor != "local":
            raise OptionError("Missing option -o / --out: on a cluster, name a file in a folder that all nodes see.")
        if not self.overlap:
            self._check_without_test_set()

    def _check_without_test_set(self) -> None:
        for name in _ONLY_FOR_OVERLAP:
            if self.is_set(name):
                raise LmshardError(f"{flag_of(name)} is for the test set of --overlap. Leave it out.")
        for text in self.text:
            if not text:
                raise OptionError("--text is empty, and every document holds that. Give the string to find.")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise LmshardError(f"--text is {text!a}, which is not valid UTF-8. Check the locale.") from None


@options_class
class InspectOptions(Options):
    datasets: tuple[str, ...] = option(Texts("DATASET..."), help=_DATASET_OR_PLAN_HELP, positional=True)
    by: str | None = option(Text("FIELD"), None, "Count documents and tokens by this field's values, or quantiles.")
    tokens: int | None = option(Count(), None, "A run's budget: print each dataset's samples, tokens and epochs.")
    weights: tuple[float, ...] = option(Numbers(), (), "One for each dataset.", otherwise="their sizes")
    seq_len: int | None = option(
        Length(), None, "The sequence length of that run.", otherwise="that of the packed rows, or 1024"
    )
    plot: str | None = option(Text("FILE"), None, "Also draw it, as .png, .svg or .pdf. This needs matplotlib.")
    state: str | None = option(Text("FILE"), None, _PLAN_STATE_HELP)

    @property
    def plan(self) -> str | None:
        return _plan_among(self.datasets)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plan and (flag := next(filter(self.is_set, ("by", "tokens", "weights", "seq_len")), None)):
            raise OptionError(f"{flag_of(flag)} is for datasets, and {self.plan} is a plan. Leave it out.")
        if self.state and not self.plan:
            raise OptionError("--state is for a plan. Leave it out.")
        if self.plot and self.tokens is not None:
            raise OptionError("--plot draws datasets or a plan. To draw this run, write it as a plan of one stage.")
        if self.tokens is None and (self.weights or self.seq_len):
            raise OptionError("--weights and --seq-len describe a run. Give its budget with --tokens.")
        if self.tokens is not None and self.by:
            raise OptionError("--tokens describes a run, and --by the documents. Give one.")


@options_class
class ShowOptions(Options):
    datasets: tuple[str, ...] = option(Texts("DATASET"), (), _DATASET_OR_PLAN_HELP, positional=True)
    doc: int | None = option(Whole(), None, "The document to print, from 0.", otherwise="the start of the first few")
    split: SplitName | None = option(
        OneOf(SplitName), None, "The split to look at.", otherwise="train, if there is one"
    )
    step: int | None = option(Count(0), None, "The step to print, from 0; with --state and no plan, from that state.")
    steps: int = option(Count(), 1, "How many steps to print.")
    rank: int = option(Whole(0), 0, "The rank whose batch to print.")
    world_size: int = option(Count(), 1, "The number of ranks.")
    batch_size: int = option(Count(), 1, "For each rank.")
    seq_len: int | None = option(Length(), None, "Tokens in a row.", otherwise="that of the packed rows or the state")
    seed: int = option(Whole(), 42, _LOADER_HELP)
    shuffle: bool | str = option(Order(), "true", _LOADER_HELP)
    epochs: int | None = option(Count(), None, _LOADER_HELP)
    max_samples: int | None = option(Count(0), None, _LOADER_HELP)
    max_samples_per_source: int | None = option(Count(), None, _LOADER_HELP)
    exclude: str | None = option(Text("FILE"), None, _LOADER_HELP)
    isolate_documents: bool | None = option(Switch(negatable=True), None, _LOADER_HELP)
    balance: bool = option(Switch(), False, _LOADER_HELP)
    state: str | None = option(
        Text("FILE"), None, "A loader's state_dict() as JSON, which gives the seed, order and weights."
    )
    color: bool | None = option(
        Switch(negatable=True), None, "Show the loss mask in colour.", otherwise="on a terminal"
    )

    @property
    def plan(self) -> str | None:
        return _plan_among(self.datasets)

    @property
    def wants_steps(self) -> bool:
        return self.step is not None or self.state is not None or self.plan is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plan and self.doc is not None:
            raise OptionError("--doc is for a dataset. Name one of the plan's sources, or give --step.")
        if self.plan and self.state and self.split == "val":
            raise OptionError("With a plan, --state is for training. Give --step for its validation.")
        if self.wants_steps and self.doc is not None:
            raise OptionError("Give either --doc, or --step or --state.")
        describes_steps = self.seq_len or max(self.steps, self.batch_size, self.world_size, self.rank + 1) > 1
        if not self.wants_steps and self.doc is None and describes_steps:
            raise OptionError("Say which step to print, as in --step 0.")
        if len(self.datasets) != 1 and not self.state:
            raise OptionError("Name one dataset or plan. For a mixture, pass a saved loader state with --state.")


@options_class
class SeenOptions(Options):
    plan: str = option(Text("PLAN"), help="The run's plan.", positional=True)
    list: str = option(Text("LIST"), help="Documents, as `find -o` lists them.", positional=True)
    step: int | None = option(
        Count(0), None, "Look at the steps before this one.", otherwise="that of the state, or the whole run"
    )
    state: str | None = option(Text("FILE"), None, _PLAN_STATE_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if os.path.isdir(self.plan):
            raise OptionError(f"{self.plan} is a folder. Name a plan: the YAML file of a run's sources and stages.")


def _plan_among(names: tuple[str, ...]) -> str | None:
    plans = [name for name in names if name.lower().endswith((".yaml", ".yml", ".json")) and not os.path.isdir(name)]
    plans = [name for name in plans if os.path.basename(name) != MANIFEST]
    if plans and len(names) > 1:
        raise OptionError(f"{plans[0]} is a plan, which names its own sources. Give it alone.")
    return plans[0] if plans else None


@options_class
class StatusOptions(Options):
    out: str = option(Text("OUT"), help="What was given to -o.", positional=True)
