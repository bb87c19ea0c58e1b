import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import pg_jax as pg
from pg_jax.cli import main, process, reading

MINE = """import pg_jax as pg
from neighbour import ONE

def sound(batch, *, scale=1.0):
    print("chatter")
    return ONE * scale * batch.step_weight * pg.returns(batch)

def faulty(batch):
    return batch.rewards

def narrow(batch):
    return batch.reward[0]

def branching(batch):
    return batch.reward if batch.reward.sum() > 0 else -batch.reward

def bandit():
    return pg.TabularMDP(transition=[[[1], [1]]], reward=[[0, 1]], initial=[1], horizon=2)
"""
SMALL = "--set hidden=none num_envs=2 num_steps=8 --steps 1.6e2"


@pytest.fixture
def pg_jax(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and gives (status, out, err). Global settings stay as they are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(process, "collect_less_often", lambda: None)
    monkeypatch.setattr(process, "keep_compiled_programs", lambda: None)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *args, **kwargs: pytest.fail("a cluster was sought")
    )
    Path("mine.py").write_bytes(MINE.replace("\n", "\r\n").encode())
    Path("neighbour.py").write_text("ONE = 1")
    Path("unfinished.py").write_text("x = 1\ndef f(:\n")
    Path("leaving.py").write_text("import sys\nsys.exit(0)\n")
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.parametrize("line", ["--help", "", "sweep --help", "--version"])
def test_help_imports_no_jax(line):
    command = [sys.executable, "-X", "importtime", "-m", "pg_jax", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert done.returncode == 0 and "pg-jax" in done.stdout
    assert "tyro" in imported and not {"jax", "numpy"} & imported


def test_verify_says_its_verdict_in_the_exit_status(pg_jax):
    status, out, _ = pg_jax("verify mine.py:sound --env mine.py:bandit --json")
    assert (status, json.loads(out)["verdict"]) == (0, "unbiased")
    status, out, _ = pg_jax("verify mine.py:sound --env mine.py:bandit --set scale=2")
    assert status == 1 and "100%" in out
    assert pg_jax("verify mine.py:sound --env mine.py:bandit --method sampling --episodes 64")[0] == 3


def test_verify_keeps_compiled_programs_and_imports_little(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pg_jax",
        "verify",
        "Reward-To-Go",
        "--batch-size",
        "1",
    ]
    homes = {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | homes)
    imported = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert done.returncode == 0 and "unbiased" in done.stdout
    assert not {"xarray", "matplotlib", "gymnax", "orbax.checkpoint"} & imported
    assert list(tmp_path.rglob("pg-jax/programs/*-cache"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify reward_to_og", "Did you mean 'reward_to_go'"),
        ("verify absent.py:f", "no file absent.py"),
        ("verify mine.py:suond", "Did you mean 'sound'"),
        ("verify mine.py", "Say which"),
        ("verify unfinished.py:f", "unfinished.py, line 2"),
        ("verify leaving.py:f", "leaving.py, line 2"),
        ("verify mine.py:faulty --env mine.py:bandit", "mine.py, line 9\n    return batch.rewards"),
        ("verify gae --gamma 2", r"gamma must be in [0, 1]"),
        ("train a2c CartPole-v1 --estimator mine.py:faulty", "mine.py, line 9"),
        ("train a2c CartPole-v1 --estimator mine.py:branching", "mine.py, line 15"),
        ("train a2c CartPole-v1 --estimator mine.py:narrow", "[T, B]"),
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPole-v1 --steps 10", "below one update"),
        ("train ppo CartPole-v1 --set gamma", "name=value"),
        ("train ppo CartPole-v1 --set gamma=1 --set gamma=0", "twice"),
        ("train dqn Pendulum-v1", "continuous"),
        ("sweep a2c CartPole-v1 --grid gama=0.5,1", "Did you mean 'gamma'"),
        ("sweep a2c CartPole-v1 --seeds 9-3", "at least 9"),
        ("sweep a2c CartPole-v1 --seeds 1,000", "could be a count or seed numbers"),
        ("sweep a2c CartPole-v1 --seeds 2,500", "could be a count or seed numbers"),
        ("sweep a2c CartPole-v1 --grid env.masscart=1,2", "never reads it"),
        ("sweep a2c CartPole-v1 --out .", "holds other files"),
        ("sweep a2c CartPole-v1 --hosts 2", "go together"),
        ("sweep a2c CartPole-v1 --distributed", "need --out"),
        ("compare --algorithm dqn", "uses no estimator"),
        ("report absent", "does not exist"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(pg_jax, line, message):
    status, _, err = pg_jax(line)
    assert status == 2 and message in err and "Traceback" not in err
    assert not Path("runs").exists()


def test_train_is_the_python_call_with_the_preset(pg_jax):
    status, out, err = pg_jax(f"train A2C cartpole-v1 --seed 3 {SMALL} --set env.gravity=5")
    assert (status, err) == (0, "") and "after 160 steps" in out
    algorithm = pg.preset("a2c", "CartPole-v1", hidden=(), num_envs=2, num_steps=8)
    run = pg.train(algorithm, "CartPole-v1", steps=160, seed=3, env_params={"gravity": 5})
    assert pg.load("runs/train-a2c-CartPole-v1").isel(seed=0).identical(run.curves)
    assert jax.tree.all(
        jax.tree.map(
            lambda a, b: (a == b).all(), pg.load_policy("runs/train-a2c-CartPole-v1").params, run.params
        )
    )
    assert "runs/train-a2c-CartPole-v1-2" in pg_jax(f"train a2c CartPole-v1 {SMALL}")[1]


def test_a_fault_of_ours_gets_a_traceback_even_after_a_users_file_was_loaded(pg_jax, monkeypatch):
    monkeypatch.setattr(pg, "train", lambda *args, **kwargs: [][0])
    status, _, err = pg_jax("train a2c CartPole-v1 --estimator mine.py:sound")
    assert status == 70 and "Traceback" in err and "IndexError" in err


@pytest.mark.parametrize("command", ["train", "sweep --seeds 2"])
def test_a_score_is_printed_though_no_episode_ended_in_the_last_interval(pg_jax, command):
    status, out, _ = pg_jax(
        f"{command} a2c MountainCar-v0 --steps 250 --set hidden=none num_envs=1 num_steps=50"
    )
    assert status == 0 and "-200" in out and "nan" not in out


def test_a_folder_whose_code_cannot_be_confirmed_names_the_flag(pg_jax):
    line, folder = f"train a2c CartPole-v1 {SMALL}", Path("runs/train-a2c-CartPole-v1")
    pg_jax(line)
    manifest = json.loads((folder / "experiment.json").read_text())
    manifest["versions"]["pg_jax"] = "0.0.1"
    (folder / "experiment.json").write_text(json.dumps(manifest))
    status, _, err = pg_jax(line)
    assert status == 2 and "pg_jax 0.0.1" in err and "--same-code" in err
    assert pg_jax(f"{line} --same-code")[0] == pg_jax(line)[0] == 0
    assert list(Path("runs").iterdir()) == [folder]


@pytest.mark.parametrize(("tasks", "gpus"), [("2", list(range(8))), ("16", None)])
def test_the_only_task_on_a_node_takes_all_its_gpus(pg_jax, monkeypatch, tasks, gpus):
    calls, settings = [], {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda **kwargs: calls.append(kwargs))
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    for name, value in {"NTASKS": tasks, "STEP_NUM_NODES": "2", "GPUS_ON_NODE": "8"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    pg_jax("sweep a2c CartPole-v1 --steps 1 --out here --distributed")
    assert calls == [{"local_device_ids": gpus}] and settings["jax_enable_preemption_service"] is False


def test_sweep_then_report(pg_jax):
    line = f"sweep a2c CartPole-v1 {SMALL} --grid learning_rate=1e-3,1e-2 --seeds 4-6,9 --out here"
    status, out, _ = pg_jax(line)
    assert status == 0 and "diverged" in out
    results = pg.load("here")
    assert results["seed"].values.tolist() == [4, 5, 6, 9]
    assert results["learning_rate"].values.tolist() == [1e-3, 1e-2]
    status, _, err = pg_jax(f"{line} --set gamma=0.5")
    assert status == 2 and "is now 0.5" in err
    assert pg_jax("report here --csv all.csv")[0] == 0
    assert Path("here/report.html").exists() and len(Path("all.csv").read_text().splitlines()) == 81


@pytest.mark.slow
def test_compare_does_the_main_job_and_can_be_run_again(pg_jax):
    line = "compare mine.py:sound mine.py:sound(scale=2) --env mine.py:bandit --seeds 4 --steps 2000"
    line += " --set hidden=none learning_rate=0.05"
    status, out, _ = pg_jax(line)
    assert status == 0 and "100%" in out
    (folder,) = Path("runs").iterdir()
    returns = pg.load(folder)["episode_return"].mean("seed")
    assert returns["estimator"].values.tolist() == ["sound", "sound(scale=2.0)"]
    assert (returns[:, 0] < 1.5).all() and (returns[:, -1] > 1.9).all()
    assert (folder / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert "Bias and variance" in (folder / "report.html").read_text(encoding="utf-8")
    assert pg_jax(line)[0] == 0 and list(Path("runs").iterdir()) == [folder]


@pytest.mark.slow
def test_compare_says_so_where_there_is_no_exact_gradient(pg_jax):
    settings = "--set hidden=none env.max_steps_in_episode=64"
    status, out, _ = pg_jax(
        f"compare reward_to_go --env Pendulum-v1 --critic zero --seeds 1 --steps 1024 {settings}"
    )
    assert status == 0 and "no exact gradient" in out
    assert Path("runs/compare-Pendulum-v1/compare.png").exists()


def test_explicit_hosts_turn_detection_off_and_bind_only_their_address(pg_jax, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **kwargs: calls.append((args, kwargs)))
    monkeypatch.setattr(jax.config, "update", lambda *args: None)
    pg_jax("sweep a2c CartPole-v1 --steps 1 --out here --coordinator 127.0.0.1:9 --hosts 2 --host-index 0")
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": "127.0.0.1:9"}
    assert calls == [(("127.0.0.1:9", 2, 0), options)]


def test_grids_split_only_outside_brackets():
    grid = reading.grid([["estimator=vtrace(lam=0.5),normalized(gae(lam=1))", "hidden=(8,8),16"]])
    assert [(each.name, each.settings["lam"]) for each in grid["estimator"]] == [
        ("vtrace", 0.5),
        ("normalized(gae)", 1),
    ]
    assert grid["hidden"] == ["(8,8)", "16"]
    assert [reading.seeds(text) for text in ("1e2", "7,", "0-2")] == [100, [7], [0, 1, 2]]
    assert [reading.seeds(text) for text in ("100,200", "1,100,")] == [[100, 200], [1, 100]]


def test_groups_and_objectives(pg_jax):
    Path("aims.py").write_text(
        "import pg_jax as pg\n"
        "task = pg.TokenTask([(0,), (1,)], vocabulary=2, max_length=1)\n"
        "def twice(episodes):\n    return 2 * episodes.probability @ episodes.returns\n"
    )
    asked = "--env aims.py:task --group-size 4 --critic zero --json --objective"
    status, out, _ = pg_jax(
        f"verify with_kl(leave_one_out(outcome=true),beta=0.5) {asked} KL_regularized(5e-1)"
    )
    assert (status, json.loads(out)["objective"], json.loads(out)["group_size"]) == (
        0,
        "kl_regularized(0.5)",
        4,
    )
    status, out, _ = pg_jax(f"verify with_kl(leave_one_out,k3_in_loss) {asked} kl_regularized(0.1)")
    assert status == 1 and "the other way round" in json.loads(out)["optimizes"]
    status, out, _ = pg_jax(f"verify per_group(leave_one_out) {asked} aims.py:twice")
    assert status == 1 and json.loads(out)["scale"] == pytest.approx(0.5)
    status, _, err = pg_jax("verify leave_one_out --env TokenTask --group-size 2 --objective best_of(3)")
    assert status == 2 and "above the group size" in err


@pytest.mark.slow
def test_a_saved_policy_as_the_reference_and_a_comparison_in_groups(pg_jax):
    assert pg_jax("train grpo tokentask --steps 300 --out first --set hidden=none")[0] == 0
    again = "train grpo TokenTask --steps 300 --estimator k1_in_reward --set hidden=none reference=first"
    assert pg_jax(again)[0] == 0 == pg_jax(again)[0]
    status, out, _ = pg_jax(
        "compare best_of_k --env TokenTask --group-size 4 --objective best_of(2) --seeds 2 --steps 300"
    )
    assert status == 0 and "in groups of 4" in out and "for best_of(2)" in out
