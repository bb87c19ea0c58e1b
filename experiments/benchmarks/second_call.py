"""What a second identical call costs, most of which is the check for edits to your code."""

import statistics

import flax.linen as nn
import jax
import numpy as np
import optax
from gymnax.environments.classic_control import CartPole
from timing import seconds, table

import pg_jax as pg

REPEATS = 9


class Net(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(self.outputs)(x)


class OwnCartPole(CartPole):
    pass


def own_gae(batch):
    return pg.estimators.gae(batch)


def own_adam(rate):
    return optax.adam(rate)


def row(name, call):
    call()
    each = statistics.median(seconds(call) for _ in range(REPEATS))
    with pg.same_code():
        call()
        within = statistics.median(seconds(call) for _ in range(REPEATS))
    return [name, f"{1e3 * each:.1f}", f"{1e3 * within:.1f}"]


env, lake, net = OwnCartPole(), pg.tabulate("FrozenLake-misc"), Net(4)
params, obs = net.init(jax.random.key(0), np.zeros(16)), np.zeros(4)
size = {"num_envs": 4, "num_steps": 32}
built_in, own = pg.ppo(**size), pg.ppo(own_gae, policy=Net(2), critic=Net(1), optimizer=own_adam, **size)
run = pg.train(own, env, steps=128)
calls = {
    "One update of `train`, all built in": lambda: pg.train(built_in, "CartPole-v1", steps=128),
    "The same with five parts of your own": lambda: pg.train(own, env, steps=128),
    "`run.act` with your own network": lambda: run.act(obs),
    "`exact.gradient` with your own network": lambda: pg.exact.gradient(lake, net, params, gamma=0.99),
}
table(["Second call, in ms", "By itself", "Inside `pg.same_code()`"], (row(*each) for each in calls.items()))
