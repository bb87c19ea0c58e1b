"""Wrote this folder, with pg_jax 0.1.0 on the path. It is kept as a record: never run it again."""

import contextlib
import shutil

import jax
import numpy as np

import pg_jax as pg

PPO = {"hidden": (4,), "num_envs": 2, "num_steps": 16, "epochs": 1, "minibatches": 1, "normalize_obs": True}
REINFORCE = {"hidden": (), "num_envs": 2, "num_steps": 20}
A2C = {"hidden": (), "num_envs": 2, "num_steps": 16}


def interrupt(*_):
    raise KeyboardInterrupt


def stop_halfway(row):
    if row["step"] == 128:
        interrupt()


if __name__ == "__main__":
    options = {"steps": 256, "log_points": 4}
    for name, algorithm, env in [
        ("ppo", pg.ppo(**PPO), "Pendulum-v1"),
        ("reinforce", pg.reinforce(**REINFORCE), "CartPole-v1"),
    ]:
        whole = pg.train(algorithm, env, **options)
        whole.curves.to_netcdf(f"{name}-uninterrupted.nc", engine="h5netcdf")
        with contextlib.suppress(KeyboardInterrupt):
            pg.train(algorithm, env, out=name, checkpoint_seconds=0, callback=stop_halfway, **options)
        shutil.rmtree(f"{name}/checkpoints/seed-0/1")

    options |= {"seeds": 3, "chunk_size": 1}
    whole = pg.sweep(pg.a2c(**A2C), "CartPole-v1", **options)
    whole.to_netcdf("sweep-uninterrupted.nc", engine="h5netcdf")
    with contextlib.suppress(KeyboardInterrupt):
        pg.sweep(pg.a2c(**A2C), "CartPole-v1", out="sweep", callback=interrupt, **options)

    seen = {}
    for name, algorithm, env, size in [
        ("gaussian", pg.ppo(**PPO), "Pendulum-v1", 3),
        ("tanh", pg.a2c(**A2C, squash="tanh", log_std=-1), "Pendulum-v1", 3),
        ("dqn", pg.dqn(hidden=(4,), buffer_size=256, warmup=32), "CartPole-v1", 4),
    ]:
        run = pg.train(algorithm, env, steps=256)
        run.save(f"{name}.npz")
        obs = np.random.default_rng(0).normal(size=(20, size)).astype(np.float32)
        seen |= {f"{name}/obs": obs, f"{name}/likeliest": run.act(obs)}
        seen |= {f"{name}/sampled": run.act(obs, jax.random.key(0))}
    np.savez("actions.npz", **seen)
