"""A small sequence model, for `TokenTask`."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from pg_jax._util.checks import InputError
from pg_jax.distributions import Categorical
from pg_jax.networks import MLP, Linear


class TokenPolicy(nn.Module):
    """The next token from one-hot tokens [positions, vocabulary]: logits [vocabulary + 1], the end last.

    It is one layer of attention. The sum of the tokens so far gives a query for each of `heads` heads. Its
    parameters are shared by all prompts and positions, as a language model's are.
    """

    width: int = 32
    heads: int = 4

    @nn.compact
    def __call__(self, obs: Array) -> Categorical:
        if jnp.ndim(obs) != 2:
            raise InputError(
                f"TokenPolicy needs one-hot tokens [positions, vocabulary], not {jnp.shape(obs)}."
            )
        positions, vocabulary = obs.shape
        normal = nn.initializers.normal(1.0)
        # A product, where a sum would give all prompts much in common. The policy would then settle on one
        # answer for all, and stop exploring, before it could tell them apart.
        tokens = obs @ self.param("tokens", normal, (vocabulary, self.width), "float32")
        tokens *= self.param("positions", normal, (positions, self.width), "float32")
        summary = jnp.sum(tokens, axis=0) / positions
        queries = Linear(self.heads * self.width)(summary).reshape(self.heads, self.width)
        scores = jnp.sum(queries[:, None] * tokens, axis=-1) / self.width**0.5
        read = jnp.sum(nn.softmax(scores)[:, :, None] * tokens, axis=1) / self.heads
        return Categorical(MLP(vocabulary + 1, (2 * self.width,), "relu", scale=0.01)((summary, read)))
