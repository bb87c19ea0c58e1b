"""Recurrent PPO in `pg.sweep` against a plain `jit(vmap(train))` of the same network, in turns.

The plain loop is written as PureJaxRL's `ppo_rnn.py` is: a flax GRU under `nn.scan` with the dense layers
outside it, values taken while acting, and minibatches of whole columns. Both sides have a dense layer, a GRU
and linear heads, the same batches, epochs, minibatches and real steps, and float32. `pg.sweep` runs with its
defaults, so it also logs 50 points and bootstraps at time limits.

    python experiments/benchmarks/recurrent_speed.py [WORKLOAD ...] [--repeats 3]
"""

import argparse
import functools
import statistics
from typing import NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from gymnax.wrappers import LegacyStepAPIWrapper
from timing import in_turns, on_every_core, ratios, spread, table

import pg_jax as pg

GAMMA, LAM, CLIP, ENTROPY, RATE, EPOCHS = 0.99, 0.95, 0.2, 0.01, 1e-3, 4


class Workload(NamedTuple):
    env: str
    seeds: int
    width: int
    shared: bool
    num_envs: int
    num_steps: int
    minibatches: int
    updates: int

    @property
    def steps(self):
        return self.updates * self.num_envs * self.num_steps


# A has the defaults of `pg.ppo`, B has few wide columns, and C has many, which suits the plain loop.
WORKLOADS = {
    "A": Workload("CartPole-v1", 8, 64, False, 16, 64, 4, 8),
    "B": Workload("CartPole-v1", 8, 128, True, 4, 128, 4, 6),
    "C": Workload("Acrobot-v1", 8, 64, True, 64, 32, 2, 6),
}


class ScannedGRU(nn.Module):
    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, carry, inputs):
        x, starts = inputs
        return nn.GRUCell(carry.shape[-1])(jnp.where(starts[:, None], 0, carry), x)


class ActorCritic(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, carries, obs, starts):
        """There is one torso for each carry. The first is the policy's, and the last the critic's."""
        carries, features = zip(
            *(ScannedGRU()(h, (jnp.tanh(nn.Dense(h.shape[-1])(obs)), starts)) for h in carries)
        )
        logits = nn.Dense(self.actions, kernel_init=nn.initializers.orthogonal(0.01))(features[0])
        return carries, nn.log_softmax(logits), nn.Dense(1)(features[-1])[..., 0]


def plain_train(work, key):
    """The rewards of each update, over the episodes that ended in it."""
    env, env_params = gymnax.make(work.env)
    env, network = LegacyStepAPIWrapper(env), ActorCritic(env.num_actions)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(RATE))
    key, init_key, reset_key = jax.random.split(key, 3)
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, work.num_envs), env_params)
    starts = jnp.ones(work.num_envs, bool)
    carries = (jnp.zeros((work.num_envs, work.width)),) * (1 if work.shared else 2)
    params = network.init(init_key, carries, obs[None], starts[None])

    def taken(log_probs, action):
        return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]

    def act(params, runner, key):
        obs, state, starts, carries = runner
        action_key, step_key = jax.random.split(key)
        carries, log_probs, value = network.apply(params, carries, obs[None], starts[None])
        action = jax.random.categorical(action_key, log_probs[0])
        keys = jax.random.split(step_key, work.num_envs)
        after, state, reward, done, _ = jax.vmap(env.step, (0, 0, 0, None))(keys, state, action, env_params)
        row = obs, starts, action, taken(log_probs[0], action), value[0], reward, done
        return (after, state, done, carries), row

    def advantages(carry, row):
        (advantage, next_value), (value, reward, done) = carry, row
        advantage = reward + GAMMA * ~done * (next_value + LAM * advantage) - value
        return (advantage, value), advantage

    def loss(params, carries, obs, starts, action, old_log_prob, advantage, target):
        _, log_probs, value = network.apply(params, jax.tree.map(lambda h: h[0], carries), obs, starts)
        ratio = jnp.exp(taken(log_probs, action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
        return jnp.mean(0.5 * (value - target) ** 2 - gain - ENTROPY * entropy)

    def descend(learner, minibatch):
        params, opt_state = learner
        updates, opt_state = optimizer.update(jax.grad(loss)(params, *minibatch), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    def epoch(batch, learner, key):
        order = jax.random.permutation(key, work.num_envs).reshape(work.minibatches, -1)
        return jax.lax.scan(descend, learner, jax.tree.map(lambda x: x[:, order].swapaxes(0, 1), batch))

    def update(carry, key):
        (learner, runner), (act_key, epoch_key) = carry, jax.random.split(key)
        first = jax.tree.map(lambda h: h[None], runner[3])
        runner, rows = jax.lax.scan(
            functools.partial(act, learner[0]), runner, jax.random.split(act_key, work.num_steps)
        )
        value, reward, done = rows[4:]
        last = network.apply(learner[0], runner[3], runner[0][None], runner[2][None])[2][0]
        _, advantage = jax.lax.scan(advantages, (0 * last, last), rows[4:], reverse=True)
        batch = first, *rows[:4], advantage, advantage + value
        learner, _ = jax.lax.scan(
            functools.partial(epoch, batch), learner, jax.random.split(epoch_key, EPOCHS)
        )
        return (learner, runner), reward.sum() / jnp.maximum(done.sum(), 1)

    start = (params, optimizer.init(params)), (obs, state, starts, carries)
    return jax.lax.scan(update, start, jax.random.split(key, work.updates))[1]


def plain(work, by_hand=False):
    train = jax.jit(jax.vmap(functools.partial(plain_train, work)))
    keys = jax.random.split(jax.random.key(0), work.seeds)

    def run():
        curves = on_every_core(train, keys) if by_hand else [jax.block_until_ready(train(keys))]
        return sum(curve.size for curve in curves) * work.num_envs * work.num_steps

    return run


def ours(work):
    shapes = {name: getattr(work, name) for name in ("shared", "num_envs", "num_steps", "minibatches")}
    algorithm = pg.ppo(
        recurrent="gru",
        hidden=(work.width,) * 2,
        epochs=EPOCHS,
        learning_rate=RATE,
        entropy_bonus=ENTROPY,
        **shapes,
    )

    def run():
        results = pg.sweep(algorithm, work.env, steps=work.steps, seeds=work.seeds, progress=False)
        return int(results.steps_taken.isel(step=-1).sum())

    return run


def race(name, work, repeats):
    rates = in_turns({"ours": ours(work), "plain": plain(work), "by hand": plain(work, True)}, repeats)
    network = f"{work.width}, {'shared' if work.shared else 'separate'}"
    shape = f"{work.seeds}; {work.num_envs} x {work.num_steps}; {EPOCHS} x {work.minibatches}"
    speeds = [spread(rates[who], 1e3, 1) for who in ("ours", "plain")]
    by_hand = f"{statistics.median(ratios(rates['ours'], rates['by hand'])):.2f}"
    return [
        f"{name}. {work.env}",
        network,
        shape,
        *speeds,
        spread(ratios(rates["ours"], rates["plain"])),
        by_hand,
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    header = ["Workload", "GRU", "Seeds; envs x steps; epochs x minibatches", "pg_jax, k steps/s", "Plain"]
    header += ["Ratio", "Over plain on every core"]
    table(header, (race(name, WORKLOADS[name], options.repeats) for name in options.workloads))
