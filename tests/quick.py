"""`--quick`: the tests that run in this process in well under a second, with no torch, hub or cluster."""

import subprocess
import sys
from collections import Counter

import pytest

# These cannot even be imported without torch or a peer's package, or are slow throughout.
LEFT_OUT = (
    "cluster",
    "api/test_callers.py",
    "cli/test_configs.py",
    "compat/test_interface_torch.py",
    "read/test_from_hub.py",
    "read/test_megatron.py",
    "inputs/test_hub.py",
    "test_concurrency.py",
    "test_install.py",
    "test_isolation.py",
    "test_scripts.py",
    "test_torch.py",
    "trainers",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=__doc__)


def pytest_configure(config):
    if config.getoption("quick"):
        sys.modules["torch"] = None  # or transformers would spend seconds importing it


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and str(collection_path).endswith(LEFT_OUT):
        return True


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases = Counter()
    quick, others = [], []
    for item in items:
        is_slow = item.get_closest_marker("slow") is not None
        cases[item.function] += not is_slow
        (others if is_slow or cases[item.function] > 1 else quick).append(item)  # one case of each
    config.hook.pytest_deselected(items=others)
    items[:] = quick


@pytest.fixture(autouse=True)
def _stays_in_process(request, monkeypatch):
    def refuse(self, command, *_, **__):
        self._child_created = False
        pytest.fail(f"A test that starts another program needs @pytest.mark.slow: {command}")

    if request.config.getoption("quick"):
        monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
