"""`python -m pg_jax` is `pg-jax`."""

import sys

from pg_jax.cli import main

sys.exit(main())
