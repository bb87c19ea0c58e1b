"""Stopping anywhere, and going on to the same bits."""

import itertools
import os

import numpy as np
import pytest

import pg_jax as pg
from pg_jax.runs import driver, placement
from tests.runs.toys import ENV, assert_same_bits, bits, sweep, uneven_walk, walk


def interrupted(algorithm, at, **options):
    def stop(row):
        if row["step"] == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pg.train(algorithm, ENV, callback=stop, checkpoint_seconds=0, **options)


@pytest.fixture
def calls(monkeypatch):
    """Where each call of the loop starts. A call is one update, and there is no `most`-th."""

    class Calls(list):
        most = None

    seen, stretch = Calls(), driver.stretch

    def counted(start, *rest):
        seen.append(start)
        if len(seen) == seen.most:
            raise KeyboardInterrupt
        return stretch(start, *rest)

    monkeypatch.setattr(driver, "stretch", counted)
    monkeypatch.setattr(driver, "_CALL_SECONDS", 0)
    monkeypatch.setattr(placement, "cores", lambda: 1)
    return seen


def test_resuming_is_continuing(tmp_path):
    out = tmp_path / "hidden=[64,64]"
    algorithm = pg.a2c(hidden=(), num_envs=4, num_steps=128, anneal=True)
    options = {"steps": 5120, "eval_episodes": 3}
    whole, rows = pg.train(algorithm, ENV, **options), []
    interrupted(algorithm, 2560, out=out, **options)
    resumed = pg.train(algorithm, ENV, out=out, callback=rows.append, **options)
    assert [row["step"] for row in rows] == [3072, 3584, 4096, 4608, 5120]
    again = pg.train(algorithm, ENV, out=out, callback=rows.append, **options)
    assert len(rows) == 5 and len(list(out.glob("checkpoints/*"))) == 2
    for run in (resumed, again):
        assert bits(run.state) == bits(whole.state)
        assert_same_bits(run.curves, whole.curves)
    assert_same_bits(pg.load(out).isel(seed=0), whole.curves)
    with pytest.raises(pg.InputError, match="steps was 5120 and is now 10240"):
        pg.train(algorithm, ENV, out=out, **options | {"steps": 10240})


def test_a_cut_off_checkpoint_is_kept_and_the_one_before_is_used(tmp_path):
    interrupted(walk(), 30, out=tmp_path, steps=50)
    (last,) = tmp_path.glob("checkpoints/*-3.npz")
    os.truncate(last, 100)
    rows = []
    with pytest.warns(UserWarning, match="-3.npz is cut off"):
        run = pg.train(walk(), ENV, steps=50, out=tmp_path, callback=rows.append)
    assert [row["step"] for row in rows] == [30, 40, 50]
    assert_same_bits(run.curves, pg.train(walk(), ENV, steps=50).curves)
    assert [path.stat().st_size for path in tmp_path.glob("checkpoints/*.damaged")] == [100]


@pytest.mark.parametrize("log_points", [1, 20])
@pytest.mark.parametrize("algorithm", [walk(), uneven_walk()], ids=["segments", "episodes"])
def test_a_sweep_stopped_after_every_other_update_ends_the_same(tmp_path, request, algorithm, log_points):
    options = {"steps": 100, "seeds": 3, "chunk_size": 4, "log_points": log_points}
    whole, calls = sweep(algorithm, **options), request.getfixturevalue("calls")
    calls.most = 3
    for stops in itertools.count():
        calls.clear()
        try:
            resumed = sweep(algorithm, out=tmp_path, checkpoint_seconds=0, **options)
            break
        except KeyboardInterrupt:
            assert stops < 50
    assert stops > 3
    assert_same_bits(resumed, whole)
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize(("seeds", "chunk_size", "starts"), [(8, 4, 1), (4, 2, 2), ([3, 9], 2, 1)])
def test_a_checkpoint_serves_other_seeds_and_chunk_sizes(tmp_path, calls, seeds, chunk_size, starts):
    calls.most = 8
    with pytest.raises(KeyboardInterrupt):
        sweep(seeds=4, chunk_size=4, out=tmp_path, checkpoint_seconds=0)
    calls.most = None
    calls.clear()
    resumed = sweep(seeds=seeds, chunk_size=chunk_size, out=tmp_path)
    assert calls[: 3 * starts] == [7, 8, 9] * starts
    np.testing.assert_allclose(resumed["episode_return"], sweep(seeds=seeds)["episode_return"], rtol=1e-6)
    # Seeds 0 to 2 are not finished in the last case, and keep their work.
    assert bool(list(tmp_path.glob("checkpoints/*"))) == (seeds == [3, 9])
