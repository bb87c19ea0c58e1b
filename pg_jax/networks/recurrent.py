"""The built-in networks with memory: dense layers, a GRU or an LSTM, and linear heads."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pg_jax._util.trees import over_steps, where
from pg_jax.networks.feedforward import MLP, uniform
from pg_jax.networks.memory import Carry, WithMemory


class Cell(NamedTuple):
    """A gated cell of width H. Its carry is a tuple of `parts` arrays [H], of which the last is its output.

    Attributes:
        gates: How many blocks of H numbers the input and the last output are each mapped to.
        update: The next carry, from the carry and those two [..., gates * H].
    """

    gates: int
    parts: int
    update: Callable[[Carry, Array, Array], Carry]


# Added to the gate that keeps the carry, so that a new network forgets slowly (Jozefowicz et al., 2015).
_KEEP = 1.0


def _gru(carry: Carry, from_input: Array, from_output: Array) -> Carry:
    """Cho et al. (2014), with the reset gate after the product, as in cuDNN and flax."""
    x, h = jnp.split(from_input, 3, axis=-1), jnp.split(from_output, 3, axis=-1)
    reset, keep = _sigmoid(x[0] + h[0]), _sigmoid(x[1] + h[1] + _KEEP)
    new = jnp.tanh(x[2] + reset * h[2])
    return (new + keep * (carry[0] - new),)


def _lstm(carry: Carry, from_input: Array, from_output: Array) -> Carry:
    """Hochreiter and Schmidhuber (1997), with a forget gate."""
    write, keep, new, show = jnp.split(from_input + from_output, 4, axis=-1)
    cell = _sigmoid(keep + _KEEP) * carry[0] + _sigmoid(write) * jnp.tanh(new)
    return cell, _sigmoid(show) * jnp.tanh(cell)


def _sigmoid(x: Array) -> Array:
    """On a CPU this is faster than a division by an exponential."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


CELLS = {"gru": Cell(3, 1, _gru), "lstm": Cell(4, 2, _lstm)}


@dataclasses.dataclass(frozen=True)
class GatedNetwork(WithMemory):
    """An `MLP` whose last hidden layer is a cell of `CELLS`, and whose output is that of `head`."""

    head: nn.Module
    cell: str
    hidden: tuple[int, ...]
    activation: str = "tanh"
    channels: int = 0

    @property
    def initial_carry(self) -> Carry:  # type: ignore[override]
        return (np.zeros(self.hidden[-1], np.float32),) * CELLS[self.cell].parts

    def init(self, key: Array, obs: Any) -> Any:
        keys, width = jax.random.split(key, 3), self.hidden[-1]
        return {
            "encoder": self._encoder.init(keys[0], obs),
            "kernel": uniform(keys[1], (width, self._encoder.outputs), (3 / width) ** 0.5),
            "head": self.head.init(keys[2], jnp.zeros(width, jnp.float32)),
        }

    def step(self, params: Any, carry: Carry, obs: Any) -> tuple[Carry, Any]:
        from_input: Any = self._encoder.apply(params["encoder"], obs)
        carry = CELLS[self.cell].update(carry, from_input, carry[-1] @ params["kernel"])
        return carry, self.head.apply(params["head"], carry[-1])

    def scan(self, params: Any, carry: Carry, initial: Carry, obs: Any, starts: Array) -> tuple[Carry, Any]:
        """Only the cell is inside the loop. All else runs on every step at once."""
        from_input = over_steps(lambda obs: self._encoder.apply(params["encoder"], obs), obs)

        def one_row(carry: Carry, row: tuple[Array, Array]) -> tuple[Carry, Carry]:
            carry = where(row[1], initial, carry)
            carry = CELLS[self.cell].update(carry, row[0], carry[-1] @ params["kernel"])
            return carry, carry

        carries = jax.lax.scan(one_row, carry, (from_input, starts))[1]
        return carries, over_steps(lambda x: self.head.apply(params["head"], x), carries[-1])

    @property
    def _encoder(self) -> MLP:
        outputs = CELLS[self.cell].gates * self.hidden[-1]
        return MLP(outputs, self.hidden[:-1], self.activation, self.channels)
