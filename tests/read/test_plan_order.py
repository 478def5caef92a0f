"""The order that a plan stands for: against read/cutting.py's rule written out with lists, and its golden values."""

import copy
import json
import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

import lmshard
from lmshard import LmshardError, Loader, Plan
from lmshard.read.order import samples_at
from lmshard.read.schedule import Schedule, Source, Stage
from tests.support import counting

pytestmark = pytest.mark.filterwarnings("ignore:No tokenizer is named")

WINDOW, BASE, ONE = 24, 10**6, 2**32
WINDOWS = {"a": 7, "b": 45, "c": 230, "d": 9000}  # the last is large enough for wider groups


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    return {
        name: counting(folder / name, windows * WINDOW + 5, number * BASE)
        for number, (name, windows) in enumerate(WINDOWS.items())
    }


class ListedSource:
    def __init__(self, name, seed, slot):
        self.name, self.seed, self.slot = name, seed, slot
        self.epoch, self.unopened, self.open, self.queue = -1, [], {}, []
        self.length = self.width = self.tokens = self.skipped = self.rows = 0

    def next_row(self, length, step_rows):
        size = WINDOWS[self.name]
        if length != self.length or step_rows > self.width:
            self.length, self.width, self.queue = length, max(step_rows, min(64 * step_rows, size // 1024)), []
            for window, used in self.open.items():
                self.skipped += -used % length
                self.open[window] += -used % length
        if not self.queue:
            self.unopened = [window for window, used in self.open.items() if not used] + self.unopened
            self.open = {window: used for window, used in self.open.items() if 0 < used < WINDOW}
            if not self.open and not self.unopened:
                self.epoch += 1
                draws = np.arange(size) + self.epoch * size
                self.unopened = samples_at(draws, size, True, self.seed, self.slot, WINDOW).tolist()
            count = self.width if len(self.unopened) >= 2 * self.width else len(self.unopened)
            self.open |= dict.fromkeys(self.unopened[:count], 0)
            del self.unopened[:count]
            starts = range(0, WINDOW, length)
            self.queue = [(window, start) for start in starts for window, used in self.open.items() if start >= used]
        window, start = self.queue.pop(0)
        self.open[window] += length
        self.tokens, self.rows = self.tokens + length, self.rows + 1
        return list(WINDOWS).index(self.name) * BASE + window * WINDOW + start

    def usage(self):
        epochs = pytest.approx((self.tokens + self.skipped) / (WINDOWS[self.name] * WINDOW))
        counts = {"samples": self.rows, "tokens": self.tokens, "trained_tokens": self.tokens}
        return counts | {"epochs": epochs, "skipped_tokens": self.skipped}


def listed_run(declared):
    """Row by row. For each step: its length, each row's first token, and the usage after it."""
    slots, phases, stage, steps = [], defaultdict(lambda: ONE // 2), {}, []
    for given in declared["stages"]:
        stage |= given
        joining = {name for name, weight in stage["weights"].items() if weight} - {slot.name for slot in slots}
        for name in sorted(joining, key=lambda name: lmshard.open(declared["sources"][name]).fingerprint):
            slots.append(ListedSource(name, declared["seed"], len(slots)))
        weights = [stage["weights"].get(slot.name, 0) for slot in slots]
        for _ in range(stage["steps"]):
            firsts = []
            for _ in range(stage["global_batch_size"]):
                low, high, most = 0, len(slots), stage["global_batch_size"]
                while high - low > 1:
                    middle = (low + high) // 2
                    rate = round(math.fsum(weights[low:middle]) / math.fsum(weights[low:high]) * ONE)
                    is_left, phases[middle] = divmod(phases[middle] + rate, ONE)
                    low, high = (low, middle) if is_left else (middle, high)
                    most = math.ceil(most * (rate if is_left else ONE - rate) / ONE)
                firsts.append(slots[low].next_row(stage["seq_len"], most))
            steps.append((stage["seq_len"], firsts, {slot.name: slot.usage() for slot in slots if slot.rows}))
    return steps


def random_stages(rng, count, names):
    stages = []
    for number in range(count):
        weighted = rng.sample(names, rng.randint(1, len(names)))
        keys = {
            "seq_len": rng.choice([2, 3, 4, 6, 8, 12, 24]),
            "global_batch_size": rng.choice([6, 12, 18]),
            "weights": {name: rng.choice([1, 0.05, rng.random()]) for name in weighted},
        }
        given = {key: value for key, value in keys.items() if not number or rng.random() < 0.6}
        stages.append({"steps": rng.choice([1, 2, rng.randint(3, 25)]), **given})
    return stages


def random_plan(rng, sources):
    stages = random_stages(rng, rng.randint(1, 7), rng.sample(list(sources), rng.randint(1, 4)))
    return {"seed": rng.randrange(99), "max_seq_len": WINDOW, "sources": sources, "stages": stages}


def ranks_of(plan, world_size):
    return [Loader(plan, rank=rank, world_size=world_size) for rank in range(world_size)]


def next_step(ranks):
    rows = np.concatenate([next(loader)["input_ids"] for loader in ranks])
    assert (np.diff(rows) == 1).all()
    return rows.shape[1], rows[:, 0].tolist()


def with_another_future(rng, declared, step):
    """Also with the stage in progress split in two, and the sources in another order."""
    stages, left = [], step
    for stage in declared["stages"]:
        if left:
            stages.append(stage | {"steps": min(left, stage["steps"])})
            left -= stages[-1]["steps"]
    if stages and rng.random() < 0.5:
        stages[-1]["steps"] += rng.randint(1, 9)
    elif stages and stages[-1]["steps"] > 1:
        stages[-1]["steps"] -= 1
        stages.append({"steps": rng.randint(1, 3)})
    names = rng.sample(list(declared["sources"]), len(declared["sources"]))
    sources = {name: declared["sources"][name] for name in names}
    return declared | {"sources": sources, "stages": stages + random_stages(rng, rng.randint(1, 3), names)}


@pytest.mark.parametrize("seed", range(40))
def test_edits_and_resumes_on_any_ranks_follow_the_listed_run(sources, seed):
    rng = random.Random(seed)
    declared, state, served, usages = random_plan(rng, sources), None, [], {}
    for turn in range(3):
        plan = Plan(declared)
        ranks = ranks_of(plan, rng.choice([1, 2, 3]))
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        stop = plan.steps if turn == 2 else rng.randint(len(served), plan.steps)
        served += [next_step(ranks) for _ in range(len(served), stop)]
        usages[stop] = {name: used for name, used in ranks[0].usage().items() if used["samples"]}
        state = json.loads(json.dumps(ranks[-1].state_dict()))
        if turn < 2:
            declared = with_another_future(rng, declared, stop)
    expected = listed_run(declared)
    assert served == [step[:2] for step in expected]
    assert usages == {stop: expected[stop - 1][2] if stop else {} for stop in usages}
    assert ranks[0].skipped_tokens == sum(used["skipped_tokens"] for used in expected[-1][2].values())
    assert next(ranks[0], None) is None
    (loader,) = ranks_of(plan, 1)
    for step in rng.sample(range(plan.steps), min(5, plan.steps)):
        loader.seek(step=step)
        assert next_step([loader]) == served[step]


@pytest.mark.parametrize("seed", range(20))
def test_an_edit_of_the_past_is_refused_if_it_changes_a_step(sources, seed):
    rng = random.Random(seed)
    declared = random_plan(rng, sources)
    before, loader = listed_run(declared), Loader(Plan(declared))
    for _ in range(6):
        edited = copy.deepcopy(declared)
        key = rng.choice(["steps", "seq_len", "global_batch_size", "weights"])
        rng.choice(edited["stages"])[key] = random_stages(rng, 1, list(sources))[0][key]
        loader.seek(step=(step := rng.randint(0, len(before))))
        try:
            Loader(Plan(edited)).load_state_dict(loader.state_dict())
        except LmshardError as error:
            assert "does not give the same steps" in str(error)
            assert key in ("weights", "steps") or listed_run(edited)[:step] != before[:step]
        else:
            assert [each[:2] for each in listed_run(edited)[:step]] == [each[:2] for each in before[:step]]


@pytest.mark.parametrize("seed", range(20))
def test_no_token_comes_again_before_its_epoch_is_over(sources, seed):
    plan = Plan(random_plan(random.Random(seed), sources))
    loader, times = Loader(plan), np.zeros(len(sources) * BASE, np.int16)
    for batch in loader:
        np.add.at(times, batch["input_ids"].ravel(), 1)
        for number, (name, used) in enumerate(loader.usage().items()):
            its = times[number * BASE :][: WINDOWS[name] * WINDOW]
            assert its.max() <= math.ceil(used["epochs"])
            assert np.maximum(math.floor(used["epochs"]) - its, 0).sum() <= used["skipped_tokens"]


@pytest.mark.parametrize("seed", range(20))
def test_a_step_holds_no_two_rows_of_a_window_and_a_change_passes_over_little(sources, seed):
    rng = random.Random(seed)
    stages = random_stages(rng, 6, ["d"])
    plan = Plan({"max_seq_len": WINDOW, "sources": {"d": sources["d"]}, "stages": stages})
    loader = Loader(plan, fields=["sample_ids"])
    assert all(max(Counter(batch["sample_ids"].tolist()).values()) == 1 for batch in loader)
    changes = sum(old.seq_len % new.seq_len != 0 for old, new in zip(plan.stages, plan.stages[1:]))
    assert loader.skipped_tokens <= 2 * changes * 18 * WINDOW


@pytest.mark.parametrize("seed", range(20))
def test_the_steps_that_serve_some_tokens_are_those_of_the_listed_run(sources, seed):
    rng = random.Random(seed)
    declared = random_plan(rng, sources)
    steps, schedule = listed_run(declared), Plan(declared).schedule
    before = rng.choice([len(steps), rng.randint(0, len(steps))])
    for number, windows in enumerate(WINDOWS.values()):
        starts = np.array([rng.randrange(windows * WINDOW + 5) for _ in range(30)])
        stops = starts + [rng.choice([1, 5, 100, 5000]) for _ in starts]
        rows = [(at, first - number * BASE, step[0]) for at, step in enumerate(steps[:before]) for first in step[1]]
        expected = [
            (span, step)
            for span, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist()))
            for step, first, length in rows
            if first < stop and start < first + length
        ]
        found = schedule.steps_serving(number, starts, stops, before)
        assert sorted(zip(*(column.tolist() for column in found))) == expected


def test_one_stage_at_full_length_is_the_plain_mixture(sources):
    weights = dict(zip(sources, [1, 2, 3, 0.5]))
    stage = {"steps": 30, "seq_len": WINDOW, "global_batch_size": 6, "weights": weights}
    plain = Loader({sources[name]: weight for name, weight in weights.items()}, WINDOW, 6, seed=3)
    batches = [
        batch["input_ids"].tolist() for batch in Loader(Plan({"seed": 3, "sources": sources, "stages": [stage]}))
    ]
    assert batches == [next(plain)["input_ids"].tolist() for _ in range(30)]


def test_golden_values():
    """Saved loader states stand for these. Never change them."""
    sources = [
        Source("web", "b", 10**9, 8192, 1),
        Source("code", "a", 10**6, 8192, 1),
        Source("chat", "0", 5000, 8192, 0.3),
    ]
    stages = [
        Stage("warm-up", 0, 1001, 2048, 256, {"web": 0.8, "code": 0.2}, "tokens"),
        Stage("stable", 1001, 10**7, 1024, 1024, {"web": 0.8, "code": 0.2}, "tokens"),
        Stage("decay", 10**7 + 1001, 500, 4096, 96, {"web": 1, "code": 1, "chat": 1}, "trained_tokens"),
    ]
    schedule = Schedule(stages, sources, seed=7)

    def rows(step):
        positions = schedule.position_of(step) + np.arange(3)
        return np.column_stack(schedule.at(schedule.stage_of_step(step), positions)).tolist()

    assert rows(0) == [[0, 538115785, 0], [0, 881738632, 0], [1, 540598, 0]]
    assert rows(1000) == [[0, 529019836, 6144], [0, 350117262, 6144], [1, 546475, 0]]
    assert rows(1001) == [[0, 12993096, 0], [1, 476130, 0], [0, 576639822, 0]]
    assert rows(10**7) == [[0, 555708375, 2048], [0, 221675020, 2048], [1, 138527, 3072]]
    assert rows(10**7 + 1400) == [[2, 140, 0], [2, 4285, 0], [0, 295652803, 4096]]
    assert schedule.used_before(10**7 + 1501) == [
        (8192214005, 8389064714240, 88709120),
        (2048060251, 2097293826048, 2975744),
        (30000, 122880000, 0),
    ]
    _, steps = schedule.steps_serving(0, np.array([10**12]), np.array([10**12 + 1]), 10**7)
    assert steps.tolist() == [2363910]
    source, sample, offset = schedule.at(1, schedule.position_of(steps[-1]) + np.arange(1024))
    assert 10**12 // 1024 in (sample * 8 + offset // 1024)[source == 0]
