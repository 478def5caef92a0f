import os

# Before any library reads them: no test may call a host other than the hub's model files.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    AWS_EC2_METADATA_DISABLED="true",
)
for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
    os.environ.pop(name, None)

import pytest  # noqa: E402
from hypothesis.internal.conjecture import providers  # noqa: E402

from lmshard.runner import workspace as task  # noqa: E402
from lmshard.runner.local import LocalExecutor  # noqa: E402
from lmshard.runner.process import configure_libraries  # noqa: E402
from tests import support, vocabularies  # noqa: E402

# hypothesis also draws the literals of whatever modules are loaded, so its examples would depend on the tests before.
providers._get_local_constants = providers.Constants
configure_libraries()  # most tests run the command line in this process, which then forks as a driver does


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """lmshard's cache starts empty; the hub's is kept."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a small byte-level tokenizer.json, whose EOS is id 0."""
    return vocabularies.train_tiny(tmp_path_factory.mktemp("tiny") / "tokenizer.json")


@pytest.fixture(scope="session")
def texts():
    return support.library_texts(600)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, texts):
    return support.write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", texts)


@pytest.fixture
def tokenize(tmp_path, tiny):
    """Runs `lmshard tokenize` with the small tokenizer into a new folder, and opens the result."""
    return support.Tokenize(tmp_path, tiny)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory, tiny, corpus):
    """Several shards and a validation split. Read it only."""
    return support.Tokenize(tmp_path_factory.mktemp("dataset"), tiny)(
        corpus, "--shard-tokens", "20k", "--val-tokens", "3k"
    )


@pytest.fixture(scope="session")
def chat_dataset(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("chat")
    source = support.write_jsonl(folder / "chat.jsonl", support.conversations(120))
    return support.Tokenize(folder, tiny)(
        source, "--chat-template", vocabularies.template("smollm2"), "--shard-tokens", "9k"
    )


@pytest.fixture(scope="session")
def choice_dataset(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("choice")
    return support.Tokenize(folder, tiny)(support.write_jsonl(folder / "questions.jsonl", support.questions(23)))


@pytest.fixture(scope="session")
def large(tmp_path_factory, texts):
    return support.write_jsonl(
        tmp_path_factory.mktemp("large") / "a.jsonl", [f"{n} {text}" for n in range(30) for text in texts]
    )


@pytest.fixture
def inline(monkeypatch):
    """Run tasks in this process, and list them."""
    seen = []

    def run_here(self, tasks):
        for each in tasks:
            seen.append(each)
            yield each, task.run_task(each)

    monkeypatch.setattr(LocalExecutor, "run", run_here)
    return seen
