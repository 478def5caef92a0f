"""`--quick`: the tests that run in this process in well under a second, with no torch, hub or cluster."""

import subprocess
import sys

import pytest

# These cannot even be imported without torch or a peer's package, or are slow throughout.
LEFT_OUT = (
    "cluster",
    "api/test_callers.py",
    "cli/test_configs.py",
    "compat/test_interface_torch.py",
    "read/test_model.py",
    "sources/test_hub.py",
    "test_concurrency.py",
    "test_install.py",
    "test_scripts.py",
    "test_torch.py",
)
SEEDS = 3  # of a property test's many


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=__doc__)


def pytest_configure(config):
    if config.getoption("quick"):
        sys.modules["torch"] = None  # or transformers would spend seconds importing it


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and str(collection_path).endswith(LEFT_OUT):
        return True


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        seed = item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0
        return seed < SEEDS and not item.get_closest_marker("slow")

    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


@pytest.fixture(autouse=True)
def _stays_in_process(request, monkeypatch):
    def refuse(self, command, *_, **__):
        self._child_created = False
        pytest.fail(f"A test that starts another program needs @pytest.mark.slow: {command}")

    if request.config.getoption("quick"):
        monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
