"""What a study guarantees to a strategy that reads the values."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from averaging import Averaging, answer, atol_for, wave

import pn_torch as pn


@dataclass(frozen=True, eq=False)
class Chasing(Averaging):
    """Stages of 5, moved by the values so far and by whatever else ``propose`` is told."""

    stage: int = 5
    reads_values: bool = True

    def propose(self, history, least, remaining):
        X, fidelity = super().propose(history, least, remaining)
        shift = history.Y.sum() + least / 7 + len(history.pending.X) / 11
        return type(history.done)((X + shift).frac(), fidelity)


def holed(X):
    return wave(X).where(X[:, 0] > 0.1, torch.nan)


def unsteady(X):
    time.sleep(random.uniform(0, 0.003))
    return holed(X)


def outcome(result):
    return result.X.tolist(), result.mean.tolist(), result.reason, result.flags


@pytest.mark.parametrize("atol", [None, atol_for(12)])
@pytest.mark.parametrize(("workers", "batch_size"), [(1, 4), (3, None), (8, None), (8, 2)])
def test_the_workers_and_their_timing_do_not_change_the_result(workers, batch_size, atol):
    serial = pn.Study(Chasing(), 23, atol=atol).run(holed, catch=OSError)
    strategy = Chasing()
    with ThreadPoolExecutor(workers) as pool:
        study = pn.Study(strategy, 23, atol=atol)
        result = study.run(unsteady, pool, batch_size=batch_size, catch=OSError)
    assert outcome(result) == outcome(serial) and study.failed
    assert len(strategy.seen) >= 3 and not any(len(seen.pending.X) for seen in strategy.seen)


@pytest.mark.parametrize("atol", [None, atol_for(12)])
def test_a_journal_that_ends_at_any_record_resumes_to_the_same_result(atol, tmp_path):
    path = tmp_path / "run.jsonl"
    with ThreadPoolExecutor(4) as pool:
        whole = pn.Study(Chasing(), 23, path, atol=atol).run(unsteady, pool, catch=OSError)
        lines = path.read_bytes().splitlines(True)
        for count in range(len(lines)):
            path.write_bytes(b"".join(lines[:count]))
            study = pn.Study(Chasing(), 23, path, atol=atol)
            result = study.run(unsteady, pool if count % 2 else None, catch=OSError)
            assert outcome(result) == outcome(whole)


def test_asynchronous_workers_get_nodes_while_others_are_pending():
    strategy, delays = Chasing(), iter([0.5])

    def first_is_slow(X):  # on a busy machine, all could else finish before the next proposal
        time.sleep(next(delays, 0))
        return wave(X)

    with ThreadPoolExecutor(8) as pool:
        pn.Study(strategy, 23).run(first_is_slow, pool, asynchronous=True)
    assert any(len(seen.pending.X) for seen in strategy.seen)


def test_ask_gives_as_many_as_are_wanted_while_all_others_are_pending():
    class Stingy(Chasing):
        def propose(self, history, least, remaining):
            return super().propose(history, 1, remaining)

    for strategy in (Chasing(), Stingy()):
        study = pn.Study(strategy, 30)
        assert [len(study.ask(n)) for n in (3, 4, 12, 1, 12, 1)] == [3, 4, 12, 1, 10, 0]
        assert len({trial.x.item() for trial in study.pending}) == 30


@pytest.mark.parametrize("size", [1, 3, 4, 7])
def test_batches_need_not_line_up_with_the_stages(size):
    study, counts = pn.Study(Chasing(), 23), []
    while trials := study.ask(size):
        answer(study, trials)
        counts.append(len(trials))
    assert sum(counts) == 23 and set(counts[:-1]) == {size}
    assert study.result().reason == "spent the budget"
    study = pn.Study(Chasing(), 100, atol=atol_for(12))
    while trials := study.ask(size):
        answer(study, trials)
    assert study.result().converged and len(study.X) <= 15 + size
