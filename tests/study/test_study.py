"""Ask and tell."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from averaging import Averaging, answer, atol_for, wave

import pn_torch as pn


@pytest.fixture(params=["in memory", "journal"])
def path(request, tmp_path):
    return tmp_path / "run.jsonl" if request.param == "journal" else None


def ids(trials):
    return [trial.id for trial in trials]


def state(study, path):
    content = path and path.read_bytes()
    return ids(study.pending), ids(study.failed), study.X.tolist(), study.Y.tolist(), content


def test_the_order_of_arrival_does_not_matter():
    results = []
    for seed in range(3):
        study = pn.Study(Averaging(), budget=20)
        trials = study.ask(7) + study.ask(30)
        random.Random(seed).shuffle(trials)
        answer(study, trials)
        results.append(study.result())
    for result in results:
        assert result.X.equal(results[0].X) and result.mean.equal(results[0].mean)
        assert len(result.X) == 20 and result.Y[:, 0].equal(wave(result.X))


def test_the_budget_counts_pending_failed_and_added_trials(path):
    study = pn.Study(Averaging(stage=4), budget=10, path=path)
    study.add([0.1, 0.2], [1, 2])
    first = study.ask(5)
    study.fail(first[0].id)
    assert ids(first) == [2, 3, 4, 5, 6] and ids(study.ask(9)) == [7, 8, 9]
    assert study.ask() == [] and ids(study.pending) == list(range(3, 10))
    assert repr(study) == "Study(2 done, 7 pending, 1 failed, budget=10)"
    assert study.result().reason == "7 pending"


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_strategy_sees_pending_and_failed_nodes(adaptive):
    strategy = Averaging(stage=1, reads_values=adaptive)
    study = pn.Study(strategy)
    done, failed, pending = study.ask(3)
    study.tell(done.id, 5.0)
    study.fail(failed.id)
    study.ask()
    seen = strategy.seen[-1]
    assert seen.failed.X.equal(failed.x[None])
    assert seen.pending.X.equal(torch.stack([pending.x] if adaptive else [done.x, pending.x]))
    assert seen.Y.tolist() == ([[5.0]] if adaptive else [])


REFUSED = {
    "different value": lambda study: study.tell(0, 1.5),
    "different value or noise": lambda study: study.tell(0, 1.0, Yvar=0.1),
    "Unknown trial id 3": lambda study: study.tell(3, 1.0),
    "Unknown trial id -1": lambda study: study.tell(-1, 1.0),
    "Unknown trial id 'a'": lambda study: study.fail("a"),
    "Unknown trial id True": lambda study: study.tell(True, 1.0),
    r"finite, but is nan.*fail\(1\)": lambda study: study.tell(1, float("nan")),
    "finite, but is -inf": lambda study: study.tell(1, -np.inf),
    "1 output.* 2 were given": lambda study: study.tell(1, [1.0, 2.0]),
    "1 output.* 0 were given": lambda study: study.tell(1, []),
    "not shape": lambda study: study.tell(1, np.ones((2, 2))),
    "real numbers": lambda study: study.tell(1, None),
    "negative": lambda study: study.tell(1, 1.0, Yvar=-1),
    "nothing to retract": lambda study: study.retract(1),
    "Unknown trial id 7": lambda study: study.retract(7),
    r"rounded.*retract\(0\)": lambda study: study.add([0.414214], [2.0]),
    "cannot fail": lambda study: study.fail(0),
    "Y must be finite.*row 1": lambda study: study.add([0.1, 0.2], [1, np.nan]),
    "X must be finite.*row 0": lambda study: study.add([np.inf, 0.2], [1, 2]),
    "lengths differ": lambda study: study.add([0.1, 0.2], [1]),
    "dimensions differ": lambda study: study.add([[0.1, 0.2]], [1]),
    "Rows 0 and 2.*learn_noise": lambda study: study.add([0.1, 0.2, 0.1], [1, 2, 3]),
    "same node": lambda study: study.add(study.X, study.Y + 1),
    "fidelity": lambda study: study.add([0.1], [1], fidelity=1),
    "whole number": lambda study: study.ask(-1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_changes_nothing(path, message):
    study = pn.Study(Averaging(), budget=8, path=path)
    study.ask(3)
    study.tell(0, 1.0)
    before = state(study, path)
    with pytest.raises(ValueError, match=message):
        REFUSED[message](study)
    assert state(study, path) == before


def test_repeating_a_call_is_harmless(path):
    study = pn.Study(Averaging(), budget=8, path=path)
    study.ask(2)
    study.tell(0, 2)
    study.fail(1)
    study.add([0.1, 0.2], [1, 2])
    before = state(study, path)
    for value in (2.0, [2], np.float32(2), torch.tensor([[2.0]], requires_grad=True)):
        study.tell(np.int64(0), value)
    study.fail(1, "again")
    study.add([0.2, 0.1], [2, 1])
    assert state(study, path) == before


def test_failed_regions_are_reported_until_a_late_value_comes(path):
    study = pn.Study(Averaging(pn.Uniform([0, 0], [1, 1])), budget=6, path=path)
    first, second, *rest = study.ask(6)
    answer(study, rest)
    study.fail(first.id, "diverged")
    study.fail(second.id)
    result = study.result()
    assert result.diagnostics["failed"].equal(torch.stack([first.x, second.x]))
    assert result.diagnostics["failure_reasons"] == ["diverged", ""]
    assert "2 of 6 evaluations failed, within [0.414214, 0.828427] x [0.464102," in str(result)
    answer(study, [first, second])
    assert study.result().flags == () and len(study.result().X) == 6


def test_an_added_value_answers_the_trial_that_waits_for_it(path):
    study = pn.Study(Averaging(), budget=8, path=path)
    first, second = study.ask(2)
    study.add(torch.stack([second.x, torch.tensor([0.5])]), [3, 4])
    assert ids(study.pending) == [first.id] and study.Y.tolist() == [[3], [4]]


WRITTEN = {
    "6 digits": lambda x: float(f"{x:.6g}"),
    "6 decimals": lambda x: round(x, 6),
    "4 digits": lambda x: float(f"{x:.4g}"),
    "10 digits": lambda x: float(f"{x:.9e}"),
    "float32": np.float32,
}


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("measure", [pn.Uniform(0, 1), pn.Gaussian([0, 300], 1)], ids=str)
def test_rounded_nodes_answer_their_trials(path, name, measure):
    study = pn.Study(Averaging(measure), budget=20, path=path)
    X = torch.stack([trial.x for trial in study.ask(20)])
    copied = np.array([[WRITTEN[name](x) for x in row] for row in X.tolist()])[::-1]
    study.add(copied[:12], np.sin(copied[:12, 0]))
    for _ in range(2):
        study.add(copied, np.sin(copied[:, 0]))
        assert repr(study) == "Study(20 done, 0 pending, 0 failed, budget=20)"
    # The values were computed at the rounded nodes, and their noise allows for that.
    history = study.result().diagnostics["history"]
    assert study.X.equal(X) and ((study.Y - X[:, :1].sin()).abs() <= 2 * history.Yvar.sqrt()).all()
    assert name == "4 digits" or history.Yvar.max() < 1e-5


def test_a_round_number_near_a_trial_is_a_node_of_its_own():
    study = pn.Study(Averaging(), budget=20)
    study.ask(3)  # 0.41421, 0.82843 and 0.24264
    study.add([0.414, 0.5, 0.8], [1, 2, 3])
    assert len(study.pending) == 3 and study.X[:, 0].tolist() == [0.414, 0.5, 0.8]


@pytest.mark.parametrize(
    "mistake",
    [{"value": 9.0}, {"value": np.float32(9)}, {"value": 9.0, "Yvar": 4.0}, {"value": [1.0, 2.0]}],
    ids=str,
)
def test_a_retracted_value_leaves_no_trace_but_in_the_journal(path, mistake):
    study, twin = pn.Study(Averaging(), 4, path), pn.Study(Averaging(), 4)
    trials = study.ask(4)
    study.tell(0, **mistake)
    study.result()
    study.retract(0, "wrong job")
    assert ids(study.pending) == [0, 1, 2, 3] and not len(study.X)
    answer(study, trials[:1])
    assert study.result().mean.item() == wave(trials[0].x)
    result = (pn.Study(Averaging(), path=path) if path else study).run(wave)
    history = result.diagnostics["history"]
    assert result.Y.equal(twin.run(wave).Y) and history.Yvar is None and history.precision < 1e-15
    assert not path or '"event":"retract","id":0,"reason":"wrong job"' in path.read_text()


def test_added_values_and_failures_can_be_retracted(path):
    study = pn.Study(Averaging(), 3, path, atol=10)
    study.add([0.1, 0.2], [1, 200])
    study.fail(study.ask()[0].id)
    assert study.result().converged
    study.retract(study.done[1].id)
    study.retract(study.failed[0].id)
    study.add([0.1, 0.2], [1, 2])
    study.tell(2, 3)
    assert study.result().mean.item() == 2 and not study.result().flags


def test_nodes_that_were_planned_for_a_retracted_value_are_dropped():
    strategy = Averaging(stage=3, reads_values=True)
    study = pn.Study(strategy, 9)
    answer(study, study.ask(3))
    study.ask()
    study.retract(1)
    study.ask()
    assert [len(seen.Y) for seen in strategy.seen] == [0, 3, 2]


def test_outputs_noise_and_rounding_reach_the_strategy(path):
    study = pn.Study(Averaging(), budget=8, path=path)
    study.ask(2)
    study.tell(1, np.float32([3, 4]))
    study.tell(0, [1, 2], Yvar=[0.1, 0.2])
    history = (pn.Study(Averaging(), path=path) if path else study).result().diagnostics["history"]
    assert history.Y.tolist() == [[1, 2], [3, 4]] and history.Yvar.tolist() == [[0.1, 0.2], [0, 0]]
    assert history.precision == np.finfo(np.float32).eps


def test_fidelities_are_charged_their_costs(path):
    study = pn.Study(Averaging(costs=(0.1, 0.7)), budget=2.4, path=path)
    with pytest.raises(ValueError, match="give each value's fidelity"):
        study.add([0.5], [1])
    study.add([0.5, 0.5], [1, 2], fidelity=[0, 1])
    assert [trial.fidelity for trial in study.ask(10)] == [0, 1, 0, 1]
    if path:
        again = pn.Study(Averaging(costs=(0.1, 0.7)), path=path)
        assert [trial.fidelity for trial in again.pending] == [0, 1, 0, 1] and not again.ask()


def test_only_a_logarithm_may_be_minus_infinity(path):
    class OfLogs(Averaging):
        log_values = True

    study = pn.Study(OfLogs(), budget=4, path=path)
    study.ask(2)
    study.tell(0, -np.inf)
    study.tell(0, -np.inf)
    with pytest.raises(ValueError, match="finite"):
        study.tell(1, np.inf)
    assert (pn.Study(OfLogs(), path=path) if path else study).Y.tolist() == [[-np.inf]]


def test_the_tolerance_is_looked_at_once_per_stage():
    strategy = Averaging(stage=10)
    study = pn.Study(strategy, atol=atol_for(23))
    while trials := study.ask():
        answer(study, trials)
    result = study.result()
    assert strategy.looks == [10, 20, 30] and len(result.X) == 30
    assert result.converged and result.reason.startswith("met atol=")


def test_quick_values_do_not_stand_for_a_stage():
    study = pn.Study(Averaging(stage=20), atol=atol_for(10))
    straggler, *rest = study.ask(20)
    answer(study, rest)
    assert not study.result().converged
    answer(study, [straggler])
    assert study.result().converged and study.ask() == []


def test_a_lost_trial_holds_up_the_stop_for_one_stage():
    study = pn.Study(Averaging(stage=20), atol=atol_for(10))
    study.ask()
    while trials := study.ask():
        answer(study, trials)
    assert study.result().converged and len(study.X) == 40


def test_later_values_can_undo_convergence():
    study = pn.Study(Averaging(stage=10), rtol=0.25)
    trials = study.ask(10) + study.ask()
    for trial in trials[:10]:
        study.tell(trial.id, 1.0)
    assert study.result().converged
    study.tell(10, -10.0)
    assert not study.result().converged and len(study.ask()) == 1


@pytest.mark.parametrize(("budget", "converged"), [(3, True), (20, False)])
def test_a_few_values_end_only_a_run_that_cannot_go_on(budget, converged):
    study = pn.Study(Averaging(), budget, atol=100)
    study.add([0.1, 0.2, 0.3], [1, 2, 3])
    assert study.result().converged == converged


def test_threads_share_a_study(path):
    study = pn.Study(Averaging(stage=7), budget=120, path=path)

    def work(_):
        count = 0
        while trials := study.ask(2):
            answer(study, trials)
            count += len(trials)
        return count

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) == len(study.X.unique()) == 120


def test_a_study_owns_its_numbers_and_can_be_copied():
    study = pn.Study(Averaging(), budget=4)
    trial, value = study.ask()[0], np.ones(1)
    x = trial.x.clone()
    study.tell(trial.id, value)
    for array in (trial.x, value, study.X, study.Y):
        array *= 0
    for twin in (copy.deepcopy(study), pickle.loads(pickle.dumps(study))):
        assert twin.X.equal(x[None]) and twin.Y.item() == 1 and ids(twin.ask()) == [1]
    assert study.pending == []


@pytest.mark.parametrize(
    "options",
    [{"budget": 0}, {"budget": 2.5}, {"rtol": -1}, {"atol": np.nan}, {"seed": -1}],
    ids=str,
)
def test_bad_options_are_named_and_leave_no_file(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        pn.Study(pn.Uniform(0, 1), path=tmp_path / "run.jsonl", **options)
    assert not list(tmp_path.iterdir())
