"""All use of JAX's internals and of XLA's options, so that an upgrade of JAX is met in one place."""
