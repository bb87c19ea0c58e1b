"""A REINFORCE sweep on CartPole against a plain `jit(vmap(train))` that pads every episode to the time limit.

Both train the same networks with a learned baseline. The plain loop runs a fixed number of updates, and
`pg.sweep` gets as many real steps as it took. Padding matters most early on, so two lengths are timed.

    python experiments/benchmarks/reinforce_speed.py
"""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from timing import in_turns, on_every_core, ratios, spread, table

import pg_jax as pg

SEEDS, REPEATS = 16, 3
ALGORITHM = pg.reinforce()
ENV, ENV_PARAMS = gymnax.make("CartPole-v1")


def network(outputs, scale):
    head = nn.Dense(outputs, kernel_init=nn.initializers.variance_scaling(scale**2, "fan_in", "uniform"))
    activation = getattr(nn, ALGORITHM.activation)
    return nn.Sequential([*(layer for n in ALGORITHM.hidden for layer in (nn.Dense(n), activation)), head])


ACTOR, CRITIC, OPTIMIZER = network(2, 0.01), network(1, 1.0), optax.adam(ALGORITHM.learning_rate)


def padded_episode(actor_params, key):
    def step(carry, key):
        obs, state, alive = carry
        action_key, step_key = jax.random.split(key)
        action = jax.random.categorical(action_key, ACTOR.apply(actor_params, obs))
        after, state, reward, terminated, truncated, _ = ENV.step(step_key, state, action, ENV_PARAMS)
        return (after, state, alive & ~(terminated | truncated)), (obs, action, reward * alive, alive)

    keys = jax.random.split(key, ENV_PARAMS.max_steps_in_episode + 1)
    obs, action, reward, alive = jax.lax.scan(step, (*ENV.reset(keys[0], ENV_PARAMS), True), keys[1:])[1]
    to_go = jax.lax.scan(lambda g, r: (r + ALGORITHM.gamma * g,) * 2, 0.0, reward, reverse=True)[1]
    return obs, action, to_go, alive


def loss(params, obs, action, to_go, alive):
    log_prob = jnp.take_along_axis(nn.log_softmax(ACTOR.apply(params[0], obs)), action[..., None], -1)[..., 0]
    error = alive * (to_go - CRITIC.apply(params[1], obs)[..., 0])
    weights = ALGORITHM.gamma ** jnp.arange(obs.shape[1]) * jax.lax.stop_gradient(error)
    return -jnp.sum(weights * log_prob) / len(obs) + 0.5 * jnp.sum(error**2) / jnp.sum(alive)


def plain_train(key, updates):
    def update(carry, key):
        params, opt_state = carry
        episodes = jax.vmap(padded_episode, (None, 0))(params[0], jax.random.split(key, ALGORITHM.num_envs))
        changes, opt_state = OPTIMIZER.update(jax.grad(loss)(params, *episodes), opt_state)
        return (optax.apply_updates(params, changes), opt_state), jnp.sum(episodes[3])

    keys = jax.random.split(key, updates + 2)
    params = ACTOR.init(keys[0], jnp.zeros(4)), CRITIC.init(keys[1], jnp.zeros(4))
    return jnp.sum(jax.lax.scan(update, (params, OPTIMIZER.init(params)), keys[2:])[1])


def race(updates):
    train = jax.jit(jax.vmap(lambda key: plain_train(key, updates)))
    keys = jax.random.split(jax.random.key(0), SEEDS)
    budget = int(train(keys).mean())

    def ours():
        results = pg.sweep(ALGORITHM, "CartPole-v1", steps=budget, seeds=SEEDS, progress=False)
        return int(results.steps_taken.isel(step=-1).sum())

    contenders = {
        "ours": ours,
        "plain": lambda: int(train(keys).sum()),
        "by hand": lambda: sum(int(steps.sum()) for steps in on_every_core(train, keys)),
    }
    rates = in_turns(contenders, REPEATS)
    leads = [spread(ratios(rates["ours"], rates[who])) for who in ("plain", "by hand")]
    return [f"{budget:,}", spread(rates["ours"], 1e3, 0), spread(rates["plain"], 1e3, 0), *leads]


if __name__ == "__main__":
    header = ["Real steps a seed", "pg_jax, k steps/s", "Plain", "Ratio", "Over plain on every core"]
    table(header, map(race, (50, 280)))
