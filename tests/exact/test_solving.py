import numpy as np
import pytest
from scipy import sparse

import pg_jax as pg
from pg_jax.exact import solving
from tests.exact.oracles import flat, network_params, network_policy, numpy_probs

SIZE = 6000


def chain(kind):
    rng, states = np.random.default_rng(0), np.arange(SIZE)
    if kind == "dense":
        return rng.dirichlet(np.ones(900), 900)
    if kind == "dense cycle":
        return np.roll(np.eye(900), 1, axis=1)
    targets, chances = {
        "line": (np.clip(states[:, None] + [-1, 1], 0, SIZE - 1), [0.5, 0.5]),
        "random": (rng.integers(SIZE, size=(SIZE, 4)), [0.25] * 4),
        "cycle": (
            np.c_[(states + 1) % SIZE, rng.integers(SIZE, size=(SIZE, 3))],
            [1 - 3e-9, 1e-9, 1e-9, 1e-9],
        ),
    }[kind]
    return sparse.csr_array((np.tile(chances, SIZE), (np.repeat(states, len(chances)), targets.ravel())))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("kind", ["dense", "dense cycle", "line", "random", "cycle"])
def test_every_kind_of_chain_is_solved(kind, transpose, monkeypatch):
    if kind in ("random", "cycle"):
        monkeypatch.delattr(solving, "splu")  # its factors would fill in
    matrix = chain(kind)
    source = 1e-9 * (np.arange(matrix.shape[0]) == 7)
    solution = solving.Resolvent(matrix, 0.99).solve(source, transpose)
    residual = source + 0.99 * (matrix.T if transpose else matrix) @ solution - solution
    assert np.abs(residual).max() < 2e-14 * solution.max()


def test_a_large_gradient_matches_a_complex_step_along_one_direction():
    mdp = pg.exact.random_mdp(
        0, num_states=10_000, num_actions=2, num_outcomes=2, num_terminal=50, num_features=2
    )
    params, direction = network_params(0), network_params(1)
    probs = numpy_probs({name: params[name] + 1e-30j * direction[name] for name in params}, mdp.observation)
    values = np.zeros(10_000)
    for _ in range(200):  # 0.8^200 = 4e-20
        values = np.einsum(
            "sa,sak,sak->s", probs, mdp.probability, mdp.outcome_reward + 0.8 * values[mdp.next_state]
        )
    found = flat(pg.exact.gradient(mdp, network_policy, params, gamma=0.8)) @ flat(direction)
    assert found == pytest.approx(np.imag(mdp.initial @ values) / 1e-30, rel=1e-10)


def test_an_ending_too_rare_for_float64_is_refused():
    with pytest.raises(pg.InputError, match="so rarely"):
        pg.exact.objective(pg.exact.short_corridor(), pg.table_policy, np.array([[60.0, 0]]), gamma=1)


def test_dense_views_of_a_huge_mdp_are_refused():
    mdp = pg.TabularMDP(sparse.eye_array(100_000), np.zeros((100_000, 1)), np.full(100_000, 1e-5))
    for view in ("transition", "observation"):
        with pytest.raises(pg.InputError, match="the limit is"):
            getattr(mdp, view)
