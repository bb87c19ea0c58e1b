"""The `pg-jax` command. JAX is imported only once the arguments have been read."""

import sys
from collections.abc import Sequence

import tyro

import pg_jax
from pg_jax.cli.arguments import COMMANDS, DESCRIPTION
from pg_jax.cli.errors import explained


def main(args: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    args = list(sys.argv[1:] if args is None else args)
    if args == ["--version"]:
        print(f"pg-jax {pg_jax.__version__}")
        return 0
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="pg-jax",
        description=DESCRIPTION,
        args=args or ["--help"],
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    from pg_jax.cli.commands import run

    return explained(lambda: run(command))
