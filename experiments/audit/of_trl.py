"""TRL's trainers, from rewards to loss. Only the model, the sampler and the reward function are stand-ins."""

import collections
import functools
from functools import partial
from types import SimpleNamespace

import independent
import torch
from check import Check
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

import pg_jax as pg

torch.set_num_threads(1)
ONE_PROCESS = SimpleNamespace(
    device="cpu", process_index=0, num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x
)
MODEL = SimpleNamespace(
    training=True,
    is_activation_checkpointing=False,
    activation_checkpointing_enable=None,
    activation_checkpointing_disable=None,
)
TRAINERS = {"grpo": (GRPOTrainer, GRPOConfig), "rloo": (RLOOTrainer, RLOOConfig)}


@functools.cache
def attributes(config, **settings):
    """What a trainer's constructor would set: TRL's defaults, for one update on each batch."""
    args = config(**settings, use_cpu=True, bf16=False, report_to="none")
    return vars(args) | {
        "args": args,
        "accelerator": ONE_PROCESS,
        "model": MODEL,
        "ref_model": "reference",
        "_tokenizer": SimpleNamespace(pad_token_id=0),
        "epsilon_low": args.epsilon,
        "epsilon_high": args.epsilon_high or args.epsilon,
        "current_gradient_accumulation_steps": 1,
        "reward_weights": torch.ones(1),
        "reward_func_names": [],
        **dict.fromkeys(["environment_factories", "environments", "tools"]),
        **dict.fromkeys(["aux_loss_enabled", "_entropy_bonus_enabled"], False),
    }


def stand_in(config, x, **settings):
    """A trainer's `self`, whose model has just given the answers `x`."""
    lists = partial(collections.defaultdict, list)
    self = SimpleNamespace(**attributes(config, **settings), _pending_extra_logs={}, _pending_metrics={})
    self.num_generations, self._metrics, self._logs = x.group_size, {"train": lists()}, lists()
    answers = [[1] * int(length) for length in x.mask.sum(1).tolist()]
    texts = [[1]] * len(answers), answers, [""] * len(answers)
    self._generate = lambda _: texts if config is RLOOConfig else (*texts[:2], None, texts[2], *[None] * 4)
    self._calculate_rewards = lambda *_: x.reward[:, None]

    def log_probs(model, ids, mask, length, *_, **__):
        chosen = (x.reference_log_prob if model == "reference" else x.log_prob)[:, :length]
        return chosen, torch.zeros_like(chosen), None

    self._get_per_token_logps_and_entropies = log_probs
    return self


def wrapped(name, **settings):
    trainer, config = TRAINERS[name]

    def loss(batch):
        x = pg.layouts.batch_major(batch)
        self = stand_in(config, x, **settings)
        inputs = trainer._generate_and_score_completions(self, [{"prompt": ""}] * len(x.reward))
        return trainer._compute_loss(self, self.model, inputs)

    return pg.whole_episodes(pg.from_torch(loss))


GROUP, BETA = 4, 0.3
ANSWERS = {"gamma": 1, "critic": "zero", "group_size": GROUP, "batch_size": GROUP, "behind": ()}
# The group's mean shrinks the rewards' term by 1 - 1 / GROUP and leaves the KL's alone. That much is allowed.
REGULARIZED = {"objective": pg.objectives.kl_regularized(BETA * GROUP / (GROUP - 1))}


def grpo(question=None, **settings):
    name = ", ".join(f"`{key}={value!r}`".replace("'", '"') for key, value in settings.items())
    read = "loss_type", "scale_rewards", "beta", "use_bias_correction_kl", "max_completion_length"
    args = attributes(GRPOConfig, **settings)
    return Check(
        f"`GRPOTrainer`, {name or 'defaults'}",
        wrapped("grpo", **settings),
        ANSWERS | {"up_to_scale": True} | (question or {}),
        partial(independent.grpo, **{key: args[key] for key in read}),
    )


DR_GRPO = {"loss_type": "dr_grpo", "scale_rewards": "none"}
CHECKS = [
    Check("`RLOOTrainer`, `beta=0`", wrapped("rloo", beta=0.0), ANSWERS),
    Check(
        "`RLOOTrainer`, defaults",
        wrapped("rloo"),
        ANSWERS | {"objective": pg.objectives.kl_regularized(RLOOConfig.beta)},
    ),
    grpo(),
    grpo(**DR_GRPO),
    grpo(loss_type="dr_grpo"),
    *(grpo(loss_type=each, scale_rewards="none") for each in ("grpo", "dapo", "bnpo")),
    *(grpo(REGULARIZED, **DR_GRPO, beta=BETA, use_bias_correction_kl=each) for each in (True, False)),
]
