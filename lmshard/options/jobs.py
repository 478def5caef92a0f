"""What a user can ask of a job."""

from msgspec import Struct

from lmshard.runner.executors.slurm_client import SlurmOptions


class RunOptions(Struct, frozen=True):
    """How to run. None of this changes the bytes."""

    executor: str = "local"
    workers: int | None = None
    overwrite: bool = False
    detach: bool = False
    ray_address: str | None = None
    slurm: SlurmOptions = SlurmOptions()


class Sizes(Struct, frozen=True):
    """How work is divided. None of this changes the bytes either; tests shrink it to reach what only size reaches."""

    unit_bytes: int | None = None  # None: from the corpus and the workers
    part_tokens: int = 32 << 20
    part_documents: int = 1 << 19
    run_tokens: int = 64 << 20  # that one shuffle task sorts
    fan_in: int = 128  # runs that one shuffle task reads
    direct_runs: int = 8  # a corpus of up to this many runs is shuffled in one pass


class TokenizeOptions(Struct, frozen=True, kw_only=True):
    inputs: tuple[str, ...]
    out: str
    tokenizer: str = "openai-community/gpt2"
    trust_remote_code: bool = False
    engine: str = "auto"
    kind: str | None = None
    text_field: str | None = None
    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    eos: bool | None = None
    bos: bool | None = None
    eos_token: str | None = None
    bos_token: str | None = None
    special_tokens: str = "text"
    chat_template: str | None = None
    train_on: str | None = None
    question_field: str = "question"
    choices_field: str = "choices"
    answer_field: str = "answer"
    subject_field: str = "subject"
    shard_tokens: int = 100_000_000
    val_tokens: int | None = None
    val_from: str = "sample"
    val_input: tuple[str, ...] = ()
    skip_docs: int = 0
    max_docs: int | None = None
    max_tokens: int | None = None
    shuffle: bool = False
    seed: int = 42
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    download: bool = False
    on_error: str = "fail"
    max_errors: float = 0.01  # a share; above 1, a count
    sizes: Sizes = Sizes()


class PackOptions(Struct, frozen=True, kw_only=True):
    dataset: str
    out: str
    seq_len: int
    strategy: str = "best-fit"
    overlong: str | None = None
    pad_token: str | None = None
    shard_tokens: int = 100_000_000
    seed: int = 42
    group_documents: int = 1 << 20
