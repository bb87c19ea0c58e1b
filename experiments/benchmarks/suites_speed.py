"""PPO in `pg.sweep` on other suites, against Rejax and Navix's own trainer: the same work, in turns.

It needs the extras `peers`, `brax`, `jumanji`, `navix` and `craftax`. All contenders get the same task,
separate 64-64 tanh actor and critic, batch shapes and steps. The peers run as `jit(vmap(train))` with
evaluation off, and reset as their suite does: for Brax that is a replay of one start.

    python experiments/benchmarks/suites_speed.py [brax jumanji navix craftax] [--repeats 5]
"""

import argparse
import statistics
from typing import NamedTuple

import jax
import jax.numpy as jnp
from against_rejax import WIDTH, Workload, ours, rejax_ppo, vmapped
from gymnax.environments import environment, spaces
from timing import in_turns, ratios, spread, table

WORKLOADS = {
    "brax": Workload("brax/hopper/positional", 4, 64, 32, 4, 4, 4, 256),
    "jumanji": Workload("jumanji/Snake-v1", 8, 32, 64, 4, 4, 6, 256),
    "navix": Workload("navix/Navix-DoorKey-8x8-v0", 8, 16, 128, 1, 8, 12, 256),
    "craftax": Workload("craftax/Craftax-Classic-Symbolic-v1", 2, 64, 64, 4, 8, 3, 16),
}


class FiveValues(NamedTuple):
    """A suite's own auto-resetting environment for Rejax, whose adapters were written for gymnax 0.0.9."""

    begin: object  # key -> obs, state
    advance: object  # key, state, action -> obs, state, reward, done
    actions: object

    default_params = environment.EnvParams()

    def reset(self, key, params):
        obs, state = self.begin(key)
        return flat(obs), state

    def step(self, key, state, action, params):
        obs, *rest = self.advance(key, state, action)
        return flat(obs), *rest, {}

    def action_space(self, params):
        return self.actions

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, jax.eval_shape(self.reset, jax.random.PRNGKey(0), None)[0].shape)

    def __deepcopy__(self, memo):
        return self


def flat(obs):
    return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(obs)])


def brax(task):
    from brax import envs

    task, backend = task.split("/")
    env = envs.create(task, backend=backend)

    def advance(key, state, action):
        state = env.step(state, action)
        return state.obs, state, state.reward, state.done > 0

    box = spaces.Box(-1, 1, (env.action_size,))
    return FiveValues(lambda key: ((state := env.reset(key)).obs, state), advance, box)


def jumanji(task):
    from jumanji import make, wrappers

    env = wrappers.AutoResetWrapper(make(task))

    def begin(key):
        state, timestep = env.reset(key)
        return timestep.observation, state

    def advance(key, state, action):
        state, timestep = env.step(state, action)
        return timestep.observation, state, timestep.reward, timestep.last()

    return FiveValues(begin, advance, spaces.Discrete(int(env.action_spec.num_values)))


def navix(task):
    from navix import make

    env = make(task)

    def advance(key, timestep, action):
        timestep = env.step(timestep, action)
        return timestep.observation, timestep, timestep.reward, timestep.is_done()

    actions = spaces.Discrete(len(env.action_set))
    return FiveValues(lambda key: ((first := env.reset(key)).observation, first), advance, actions)


def craftax(task):
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(task, auto_reset=True)
    return FiveValues(env.reset, lambda *step: env.step(*step)[:4], spaces.Discrete(env.num_actions))


def navix_trainer(work):
    from navix import make, observations
    from navix.agents import PPO, ActorCritic, MLPEncoder, PPOHparams

    env = make(work.env.partition("/")[2])
    size = jnp.zeros(env.observation_space.shape).size
    env = env.replace(
        observation_fn=lambda state: flat(observations.symbolic(state)),
        observation_space=env.observation_space.replace(shape=(size,), dtype=jnp.float32),
    )
    shapes = {"num_envs": work.num_envs, "num_steps": work.num_steps, "num_minibatches": work.minibatches}
    settings = PPOHparams(budget=work.steps, num_epochs=work.epochs, lr=3e-4, anneal_lr=False, **shapes)
    network = ActorCritic(len(env.action_set), MLPEncoder(WIDTH), MLPEncoder(WIDTH))
    agent = PPO(hparams=settings, network=network, env=env)

    def train(key):
        state, _ = agent.train(key)
        return state.params, state.frames

    return jax.jit(jax.vmap(train)), lambda result: result[1]


def contenders(suite, work):
    env = {"brax": brax, "jumanji": jumanji, "navix": navix, "craftax": craftax}[suite]
    peers = {"Rejax": rejax_ppo(work, env(work.env.partition("/")[2]), FiveValues.default_params)}
    if suite == "navix":
        peers["Navix's PPO"] = navix_trainer(work)
    runs = {"ours": ours(work)} | {name: vmapped(work, *peer) for name, peer in peers.items()}
    if jax.default_backend() == "cpu":
        runs |= {f"{name} on every core": vmapped(work, *peer, by_hand=True) for name, peer in peers.items()}
    return runs


def row(work, rates):
    ours = rates.pop("ours")
    shape = f"{work.seeds}; {work.num_envs} x {work.num_steps}; {work.epochs} x {work.minibatches}"
    leads = (
        f"{name}: {statistics.median(rate) / 1e3:.1f}, {spread(ratios(ours, rate))}"
        for name, rate in rates.items()
    )
    return [work.env, shape, f"{statistics.median(ours) / 1e3:.1f}", "; ".join(leads)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    works = {suite: WORKLOADS[suite] for suite in options.suites}
    if jax.default_backend() != "cpu":
        works = {suite: work._replace(seeds=work.gpu_seeds) for suite, work in works.items()}
    header = [
        "Task",
        "Seeds; envs x steps; epochs x minibatches",
        "pg_jax, k steps/s",
        "Peers: k steps/s, ratio",
    ]
    table(
        header,
        (row(work, in_turns(contenders(suite, work), options.repeats)) for suite, work in works.items()),
    )


if __name__ == "__main__":
    main()
