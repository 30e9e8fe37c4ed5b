"""Journals: resuming, torn lines, damage and a full disk."""

import errno
import json
import os
import shutil
import stat
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import scipy.stats
import torch
from averaging import Averaging, Counted, answer, wave

import pn_torch as pn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def opened(path, budget=None, **options):
    return pn.Study(Averaging(stage=7), budget, path, **options)


def with_history(path):
    """A study that has three values, a failure and two pending trials."""
    study = opened(path, 12)
    study.add([0.5], [0.25])
    trials = study.ask(5)
    study.fail(trials[2].id, "no\nlicence \u00e9")
    answer(study, trials[:2])
    return study


def snapshot(study):
    trials = [[(t.id, t.x.tolist()) for t in some] for some in (study.pending, study.failed)]
    return *trials, study.X.tolist(), study.Y.tolist()


def test_a_study_resumes_where_it_was(path):
    twin = with_history(None)
    assert snapshot(with_history(path)) == snapshot(opened(path)) == snapshot(twin)
    assert opened(path).run(wave).X.equal(twin.run(wave).X)


def test_a_value_is_synced_before_tell_returns(path, monkeypatch):
    study, synced = with_history(path), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size))
    study.tell(4, 1.0)
    assert synced == [path.stat().st_size]


def test_the_file_is_as_documented(path):
    with_history(path)
    checksum, events = 0, []
    for line in path.read_bytes().splitlines():
        record = json.loads(line)
        checksum = zlib.crc32(line[: line.rindex(b',"crc"')], checksum)
        assert record["crc"] == f"{checksum:08x}"
        events.append(record["event"])
    assert events == ["start", "budget", "add", "plan", "ask", "fail", "tell", "tell"]
    assert path.read_bytes().startswith(b'{"format":"pn_torch.study","version":3,')


def test_a_file_that_is_cut_anywhere_goes_on(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    with_history(path)
    content, states = path.read_bytes(), {}
    # Every byte near the end or start of a line, and every seventh elsewhere.
    for size in range(len(content) + 1):
        if size % 7 and b"\n" not in (b"\n" + content)[max(size - 18, 0) : size + 20]:
            continue
        path.write_bytes(content[:size])
        # A line counts from its closing brace on, with or without its line break.
        lines = content[: size + 1].count(b"\n")
        study = opened(path)
        assert snapshot(study) == states.setdefault(lines, snapshot(study))
        study.add([0.99], [7.0])
        assert snapshot(opened(path)) == snapshot(study) and study.Y[-1] == 7
        assert all(json.loads(line) for line in path.read_text().splitlines())
    assert states[8] == snapshot(with_history(None)) != states[7]


def test_zeros_after_a_power_cut_are_a_torn_line(path):
    before = snapshot(with_history(path))
    path.write_bytes(path.read_bytes() + bytes(4096))
    assert snapshot(opened(path)) == before
    opened(path).tell(4, 1.0)
    assert b"\0" not in path.read_bytes()


DAMAGE = {
    "line 3.*checksum": lambda lines: [*lines[:2], lines[2].replace(b"0.25", b"0.26"), *lines[3:]],
    "line 4.*checksum": lambda lines: [*lines[:3], lines[3][:40] + b"\n", *lines[4:]],
    "line 5.*checksum": lambda lines: [*lines[:4], b"\xff\xfe\n", *lines[4:]],
    "line 6.*checksum": lambda lines: [*lines[:5], *lines[6:]],
    "line 7.*checksum": lambda lines: [*lines[:6], lines[7], lines[6]],
    "line 8.*checksum": lambda lines: [*lines[:7], lines[7].replace(b"[2]", b"[4]")],
    "line 2.*checksum": lambda lines: [lines[0], lines[1][:-1], *lines[2:]],
    "line 9.*checksum": lambda lines: [b"\n", *lines[:4], b"\n \n", *lines[4:5], *lines[6:]],
    "not a study's journal": lambda lines: [b"x,y\n", b"1,2\n"],
    "line 1 is damaged": lambda lines: [b"a note without a line break"],
    "version 4, which is newer": lambda lines: [lines[0].replace(b'"version":3', b'"version":4')],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_refused_and_the_file_left_as_it_is(path, cause):
    with_history(path)
    path.write_bytes(content := b"".join(DAMAGE[cause](path.read_bytes().splitlines(True))))
    with pytest.raises(pn.JournalError, match=cause):
        opened(path, 99)
    assert path.read_bytes() == content


def test_no_changed_byte_goes_unnoticed(path):
    with_history(path)
    content = path.read_bytes()
    for i in range(len(content)):
        path.write_bytes(content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :])
        try:
            study = opened(path)
        except pn.JournalError:
            continue
        assert i == len(content) - 1 and len(study.X) == 3  # the line break became other space


@pytest.mark.parametrize("change", [os.remove, lambda path: shutil.copy(f"{path}.other", path)])
def test_a_journal_that_is_taken_away_is_noticed(path, change):
    study = with_history(path)
    opened(f"{path}.other", 30).run(wave)
    change(path)
    with pytest.raises(pn.JournalError, match="while it was in use"):
        study.tell(4, 1.0)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("remove", [os.remove, lambda path: shutil.rmtree(path.parent)])
def test_the_values_outlive_a_journal_that_is_deleted_during_a_run(tmp_path, workers, remove):
    path, paid, lock = tmp_path / "runs" / "run.jsonl", [], threading.Lock()

    def f(X):
        with lock:
            paid.append(X.item())
            if len(paid) == 9:
                time.sleep(0.05)  # the earlier values are saved meanwhile
                remove(path)
        return wave(X)

    with ThreadPoolExecutor(3) as pool, pytest.raises(pn.JournalError, match="deleted") as caught:
        opened(path, 20).run(f, pool if workers else None)
    study = caught.value.study
    assert sorted(study.X[:, 0].tolist()) == sorted(paid) and study.Y[:, 0].equal(wave(study.X))
    assert "was deleted" in study.result().flags[0] and f"{len(paid)} done" in repr(study)
    with pytest.raises(pn.JournalError, match="resume="):
        study.ask()
    assert len(opened(path, 20).run(f, resume=study.result(), recheck=0).X) == len(paid) == 20


RESAVED = {
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n\n") + b"  \n",
    "indented": lambda text: text.replace(b"\n", b"\t\n  "),
    "all, on Windows": lambda text: b"\xef\xbb\xbf\r\n" + text.replace(b"\n", b"\r\n\r\n"),
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_journal_that_an_editor_saved_goes_on(path, name):
    study = pn.Study(pn.Uniform(0, 1), 8, path, seed=3)
    study.add([0.1, 0.2], [1, 2])
    path.write_bytes(RESAVED[name](path.read_bytes()))
    first, second = (pn.Study(pn.Uniform(0, 1), path=path) for _ in range(2))
    first.add([0.3], [3])
    second.add([0.4], [4])
    for study in (first, second, pn.Study(pn.Uniform(0, 1), path=path)):
        assert study.Y[:, 0].tolist() == [1, 2, 3, 4]


def test_every_new_folder_is_synced(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino))
    opened(tmp_path / "a" / "b" / "run.jsonl")
    assert {(tmp_path / name).stat().st_ino for name in (".", "a", "a/b")} <= synced


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES])
def test_a_file_system_need_not_sync_folders(path, monkeypatch, code):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    assert opened(path, 9).run(wave).Y.equal(opened(path).Y)


def test_macos_is_told_to_empty_the_drives_cache(path, monkeypatch):
    """There, ``fsync`` leaves the data in the cache, and network drives refuse ``F_FULLFSYNC``."""

    def control(descriptor, command):
        flushed.append((command, os.fstat(descriptor).st_size))
        if code:
            raise OSError(code, os.strerror(code))

    fcntl, study, flushed, code = pytest.importorskip("fcntl"), with_history(path), [], None
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    study.tell(4, 1.0)
    assert flushed == [(51, path.stat().st_size)]
    code = errno.EIO
    with pytest.raises(OSError):
        study.tell(5, 1.0)
    code = errno.ENOTSUP
    study.tell(5, 2.0)
    assert opened(path).Y[-1] == 2


@contextmanager
def stale(path, missing):
    """NFS's caches say that ``path`` is missing or empty, until an open goes to the server.

    As nfs(5) has it, opening renews a file's attributes, but a name that was not found stays so
    until it is created or its folder's attributes are renewed.
    """
    real_stat, real_open, cache = os.stat, open, {"missing": missing}

    def cached_stat(file, **options):
        found = real_stat(file, **options)
        if str(file) != str(path) or not cache:
            return found
        if cache["missing"]:
            raise FileNotFoundError(errno.ENOENT, "No such file")
        return os.stat_result((*found[:6], 0, *found[7:]))

    def cached_open(file, mode="r", *args, **options):
        if str(file) == str(path):
            if cache.get("missing") and "r" in mode:
                raise FileNotFoundError(errno.ENOENT, "No such file")
            cache.clear()
        return real_open(file, mode, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "stat", cached_stat)
        patch.setattr(os, "scandir", lambda folder, scan=os.scandir: cache.clear() or scan(folder))
        patch.setattr("builtins.open", cached_open)
        patch.setattr("io.open", cached_open)
        yield


@pytest.mark.parametrize("missing", [True, False])
@pytest.mark.parametrize("seed", [None, 3])
def test_the_cache_of_nfs_hides_no_value(path, missing, seed):
    first = pn.Study(pn.Uniform(0, 1), 8, path, seed=3)
    first.add([0.1, 0.2, 0.3, 0.4], [1, 2, 3, 4])
    content = path.read_bytes()
    with stale(path, missing):
        second = pn.Study(pn.Uniform(0, 1), 8, path, seed)
    assert second.Y.equal(first.Y) and path.read_bytes() == content
    with stale(path, missing=False):
        second.add([0.5], [5])
    assert first.Y.flatten().tolist() == [1, 2, 3, 4, 5]


MEASURES = [
    pn.Uniform(0, 2),
    pn.Lebesgue(0, 2),
    pn.Uniform(0, 2.001),
    pn.Uniform(0, 1e-8),
    pn.Uniform(0, 2e-8),
    pn.Uniform(1e6, 1e6 + 1),
    pn.Uniform(1e6, 1e6 + 1.001),
    pn.Uniform([0, 0], 2),
    pn.Gaussian([0, 0], [[1, 0.5], [0.5, 1]]),
    pn.Gaussian([0, 0], [[1, 0.4], [0.4, 1]]),
    pn.UniformSphere(3),
    pn.Empirical([0, 1, 2]),
    pn.Empirical([0, 1, 2], [1, 1, 1.1]),
    scipy.stats.cauchy(),
    pn.Product(torch.distributions.LogNormal(0.0, 1.0), pn.Uniform(0, 1)),
]


def test_only_the_same_measure_resumes(tmp_path):
    for i, measure in enumerate(MEASURES):
        pn.Study(measure, path=(path := tmp_path / f"{i}.jsonl"))
        content = path.read_bytes()
        pn.Study(measure, path=path)
        for other in MEASURES[:i] + MEASURES[i + 1 :]:
            with pytest.raises(pn.JournalError, match="a different measure"):
                pn.Study(other, 8, path)
        assert path.read_bytes() == content


def test_a_journal_keeps_its_seed_and_its_kind(path):
    class OfLogs(Averaging):
        kind = "log evidence"

    pn.Study(pn.Uniform(0, 1), path=path, seed=3)
    pn.Study(pn.Uniform(0, 1), path=path)
    for cause, strategy in {
        "seed=3, not 0": Averaging(),
        "simulators=1, not 2": Averaging(seed=3, costs=(1.0, 2.0)),
        "kind of run": OfLogs(seed=3),
    }.items():
        with pytest.raises(pn.JournalError, match=cause):
            pn.Study(strategy, path=path)


def test_the_budget_may_change_between_runs(path):
    f = Counted(at=4, error=KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        opened(path, 20).run(f, version=1)
    for budget, count in [(5, 5), (None, 5), (2, 5), (30, 30), (None, 30)]:
        result = opened(path, budget).run(f, version=1)
        assert len(result.X) == len(f.X) == len(f.X.unique()) == count


def test_an_archived_journal_is_read_without_a_lock(path, monkeypatch):
    before = snapshot(with_history(path))
    Path(f"{path}.lock").unlink(missing_ok=True)
    monkeypatch.setattr(os, "access", lambda *_: False)  # no file is read-only to root
    assert snapshot(opened(path)) == before and list(path.parent.iterdir()) == [path]


@contextmanager
def room_for(size):
    """Let no file grow past ``size`` bytes. Writes then stop midway, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 1, 20])
@pytest.mark.parametrize(
    "call",
    [lambda s: s.tell(4, 1.0), lambda s: s.fail(4), lambda s: s.ask(), lambda s: s.add(1, 1)],
)
def test_a_full_disk_changes_nothing(path, room, call):
    study, twin = with_history(path), with_history(None)
    content = path.read_bytes()
    with pytest.raises(OSError), room_for(len(content) + room):
        call(study)
    assert path.read_bytes() == content and snapshot(study) == snapshot(twin)
    call(study), call(twin)
    assert snapshot(opened(path)) == snapshot(twin)


def test_a_failed_sync_is_not_acknowledged(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    study = with_history(path)
    before = snapshot(study)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        study.tell(4, 1.0)
    assert snapshot(study) == snapshot(opened(path)) == before


@pytest.mark.parametrize("workers", [0, 3])
def test_a_run_holds_on_to_values_that_a_full_disk_refused(path, workers):
    f = Counted()
    with ThreadPoolExecutor(3) as pool, pytest.raises(OSError) as caught, room_for(2400):
        pn.Study(Averaging(), 20, path).run(f, pool if workers else None)
    assert "did not reach the journal" in caught.value.__notes__[-1]
    caught.value.study.run(f, recheck=0)
    assert len(f.X) == len(opened(path).X) == 20
