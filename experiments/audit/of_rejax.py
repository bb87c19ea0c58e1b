"""Rejax's PPO: its advantages, and the step of its actor."""

from functools import partial
from types import SimpleNamespace

import independent
from check import Check
from rejax.algos.ppo import PPO, AdvantageMinibatch, Trajectory

import pg_jax as pg


def gae(batch, *, lam=PPO.gae_lambda):
    x = pg.layouts.time_major(batch)
    steps = Trajectory(None, None, x.old_log_prob, x.reward, x.value, x.done)
    advantages, _ = PPO.calculate_gae(SimpleNamespace(gamma=x.gamma, gae_lambda=lam), steps, x.last_value)
    return batch.step_weight * advantages


def update_actor(batch):
    """The log-probabilities stand in for the actor's parameters, so that its gradient is the weights."""
    actor = SimpleNamespace(apply=lambda log_prob, *_, **__: (log_prob, 0 * log_prob))
    ppo = SimpleNamespace(actor=actor, clip_eps=PPO.clip_eps, ent_coef=0.0)
    optimizer = SimpleNamespace(params=batch.log_prob, apply_gradients=lambda grads: -grads)
    state = SimpleNamespace(actor_ts=optimizer, replace=lambda actor_ts: actor_ts)
    steps = Trajectory(None, None, batch.behaviour_log_prob, None, None, None)
    minibatch = AdvantageMinibatch(steps, gae(batch, lam=1.0), None)
    return batch.reward.shape[1] * PPO.update_actor(ppo, state, minibatch)


GAE, WHOLE = "`PPO.calculate_gae`", pg.configure(gae, lam=1.0)
CHECKS = [
    Check(f"{GAE}, λ = 1", WHOLE, {}),
    Check(f"{GAE}, λ = {PPO.gae_lambda} (default)", gae, {}, partial(independent.gae, lam=PPO.gae_lambda)),
    Check(f"{GAE}, λ = 1", WHOLE, {"time_limit": "bootstrap", "critic": "exact"}, independent.gae),
    Check(
        f"{GAE}, λ = 1, with no `gamma^t`",
        WHOLE,
        {"discount_steps": False},
        partial(independent.gae, discount_steps=False),
    ),
    Check(
        "`PPO.update_actor`, λ = 1",
        update_actor,
        {"gamma": 1, "num_steps": 4, "batch_size": 8, "up_to_scale": True},
        independent.standardized,
    ),
]
