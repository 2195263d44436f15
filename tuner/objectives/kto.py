"""KTO's loss: a desirable answer should gain on the reference by more than the step's baseline, and another by less."""

import torch
from torch import Tensor

from tuner.config.schema.data import LABEL
from tuner.config.schema.objectives import DPOConfig
from tuner.core.batch import Batch
from tuner.core.head import Head

# Names among a batch's `step_values`.
BASELINE = "kl"  # the estimate of the model's KL divergence from the reference
DESIRABLE_SHARE = "desirable_share"


def kto_sums(
    log_ratios: Tensor, head: Head, batch: Batch, beta: float, settings: DPOConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and the metrics, as sums over the batch's rows. `log_ratios` is of the model to the reference."""
    desirable, baseline = head.column(LABEL), batch.step_values[BASELINE]
    gains = torch.where(desirable, log_ratios - baseline, baseline - log_ratios)
    losses = torch.sigmoid(-beta * gains)
    weighted = torch.where(desirable, settings.desirable_weight * losses, settings.undesirable_weight * losses)

    # The engine divides each sum by all the rows, so a mean over one kind is first divided by that kind's share.
    rewards, share = beta * log_ratios.detach(), batch.step_values[DESIRABLE_SHARE]
    by_kind = {}
    if share > 0:
        by_kind["chosen_reward"] = (rewards * desirable).sum() / share
    if share < 1:
        by_kind["rejected_reward"] = (rewards * ~desirable).sum() / (1 - share)
    named = {"reward_accuracy": (gains > 0).sum()}
    if len(by_kind) == 2:
        named["reward_margin"] = by_kind["chosen_reward"] - by_kind["rejected_reward"]
    return weighted.sum(), named | by_kind | {"kl": torch.full_like(rewards, baseline).sum()}
