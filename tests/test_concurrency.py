"""Loaders among threads, across a fork, and at exit."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lmshard
import lmshard.torch
from tests.support import finish, start

AT_EXIT = """
import sys, lmshard.torch
loader = lmshard.torch.Loader(sys.argv[1], 32, 4)
batches = iter(lmshard.torch.Loader(sys.argv[1], 32, 4))
for _ in range(3):
    next(loader), next(batches)
"""
FORKS = """
import os, signal, sys, threading, lmshard.torch

def new():
    return lmshard.torch.Loader(sys.argv[1], 64, 16, prefetch=8, fields=("sample_ids", "segment_ids", "position_ids"))

loader, twin, busy = new(), lmshard.Loader(sys.argv[1], 64, 16, fields=("sample_ids",)), new()
done = threading.Event()

def keep_busy():
    while not done.is_set():
        next(busy)

thread = threading.Thread(target=keep_busy)
thread.start()
try:
    for _ in range(25):
        next(loader), next(twin)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            same = all(next(loader)["sample_ids"].tolist() == next(twin)["sample_ids"].tolist() for _ in range(20))
            next(busy)
            os._exit(not same)
        assert os.waitpid(child, 0)[1] == 0
finally:
    done.set()
"""


@pytest.mark.parametrize("loader_type", [lmshard.Loader, lmshard.torch.Loader])
def test_threads_share_an_epoch(dataset, loader_type):
    loader = loader_type(dataset, 32, epochs=1, fields=("input_ids", "sample_ids"))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            shares = list(pool.map(lambda _: [int(batch["sample_ids"][0]) for batch in loader], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(sum(shares, [])) == list(range(loader.samples_per_epoch))  # noqa: RUF017


def test_a_loader_in_a_global_is_silent_at_exit(dataset):
    assert finish(start([sys.executable, "-c", AT_EXIT, dataset.path])) == ("", "")


def test_a_forked_child_goes_on_where_its_parent_stood(dataset):
    assert finish(start([sys.executable, "-W", "ignore", "-c", FORKS, dataset.path])) == ("", "")
