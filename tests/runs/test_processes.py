"""Sweeps in real processes: several devices, several hosts, and kills."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import xarray as xr

import pg_jax as pg
from pg_jax.storage import folder
from tests.runs import host
from tests.runs.toys import ENV, sweep, walk

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ON_THE_CPU = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | {"JAX_PLATFORMS": "cpu"}


@pytest.fixture
def start():
    started = []

    def start(*args):
        command = [sys.executable, "-m", "tests.runs.host", *map(str, args)]
        started.append(subprocess.Popen(command, cwd=ROOT, env=ON_THE_CPU, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_eight_devices_match_one(tmp_path, start):
    assert start(tmp_path).wait(300) == 0
    for name, (algorithm, options) in host.algorithms().items():
        assert json.loads((tmp_path / name / "experiment.json").read_text())["machines"][0]["devices"] == 8
        one = pg.sweep(algorithm, ENV, **options | {"save_policies": False})
        xr.testing.assert_allclose(pg.load(tmp_path / name), one, rtol=1e-4, atol=1e-5)
    last = pg.load(tmp_path / "walk")["eval_return"][-1, -1, -1]
    assert pg.load_policy(tmp_path / "walk", seed=6, point={"drift": 3}, algorithm=walk()).params == last


def test_two_hosts_match_one_even_after_one_died(tmp_path, start):
    port = free_port()
    survivor, victim = start(tmp_path, port, 0), start(tmp_path, port, 1, "die")
    assert victim.wait(300) != 0
    # JAX would end it too, but only after 100 s without a heartbeat.
    survivor.kill()
    survivor.wait()
    with pytest.warns(UserWarning, match="of 21 runs"):
        done = int(pg.load(tmp_path)["finished"].sum())

    port = free_port()
    hosts = [start(tmp_path, port, index) for index in range(2)]
    first, second = (json.loads(each.communicate(timeout=300)[0].splitlines()[-1]) for each in hosts)
    assert first["made"] and second["made"]
    assert (
        len({*map(tuple, first["made"] + second["made"])}) == len(first["made"] + second["made"]) == 21 - done
    )
    alone = sweep(**host.OPTIONS | {"save_policies": False})
    xr.testing.assert_allclose(pg.load(tmp_path / "results.nc"), alone)
    assert first["total"] == second["total"] == pytest.approx(float(alone["eval_return"].sum()))


def test_an_error_or_sigterm_on_one_host_stops_all_in_the_middle_of_an_interval(tmp_path, start):
    port = free_port()
    hosts = [start(tmp_path, port, index, "stop") for index in range(2)]
    first, second = (each.communicate(timeout=300)[0].splitlines()[-2:] for each in hosts)
    assert second == ["RuntimeError('out of order')", "SystemExit(143)"]
    assert "Host 1 stopped: out of order" in first[0] and "Host 1 stopped: it was told to" in first[1]
    assert {path.name[:5] for path in tmp_path.glob("signal/checkpoints/*")} == {"0-0-2", "0-2-2"}


def test_hosts_with_no_coordinator_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(pg.InputError, match=r"TPU pod.*jax.distributed.initialize\(\)"):
        sweep(out=tmp_path)


def test_a_file_that_never_arrives_is_blamed_on_the_file_system(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_WAIT_SECONDS", 0)
    with pytest.raises(pg.InputError, match="file system that all hosts share"):
        folder.Folder(tmp_path, "").wait_for(["experiment.json"])


def test_killed_sweeps_end_as_undisturbed_ones():
    script = ROOT / "experiments" / "kill_and_resume.py"
    command = [sys.executable, script, "--kills=2", "--steps=400000", "--period=0.05"]
    done = subprocess.run(command, env=ON_THE_CPU, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 of 2 killed sweeps" in done.stdout
