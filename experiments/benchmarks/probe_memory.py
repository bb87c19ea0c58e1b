"""Peak memory of probing a 64-64 MLP policy with 1,000 CartPole episodes, streamed and in two batches."""

import resource

import pg_jax as pg

estimators = ["reward_to_go", "baseline", "gae", "leave_one_out", "optimal_baseline", "dice"]
for batch_size in (8, 500):
    probe = pg.Probe(estimators, episodes=1000, batch_size=batch_size)
    pg.train(pg.reinforce(), "CartPole-v1", steps=200_000, log_points=2, probes=probe)
    print(f"batches of {batch_size}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
