"""The preference losses, of which `dpo.loss` chooses one. Those of pairs are here, and KTO's is in kto.py."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tuner.config.schema import Config
from tuner.config.schema.objectives import DPOConfig
from tuner.core.batch import Batch
from tuner.core.head import Head
from tuner.errors import UserError
from tuner.objectives.kto import kto_sums

REFERENCE = "reference"  # the column that holds each sequence's log-probability under the starting model
_NEARLY_CERTAIN = -1e-9  # a log-probability. In fp32 one can round to 0, whose odds are infinite


def sequence_log_probs(head: Head) -> Tensor:
    """In fp64, because a reward is the small difference of two such sums, which run into the thousands."""
    return head.sequence_sums(head.log_probs().double())


class DPOLoss:
    """The preference loss that `dpo.loss` names, as a mean over the step's rows.

    The recipe must read its rows with `prepare_pairs`, and call `compute_reference`. The loss logs `reward_accuracy`,
    `reward_margin`, `chosen_reward` and `rejected_reward`; ORPO also logs `nll_loss`, and KTO `kl`.

    Args:
        cfg: The config, for its section `dpo`.

    Attributes:
        needs_reference: False for SimPO and ORPO, for which `compute_reference` does nothing.
    """

    def __init__(self, cfg: Config) -> None:
        self._settings = settings = cfg.dpo or DPOConfig()
        self.beta = settings.beta
        self.label_smoothing = settings.label_smoothing
        self.needs_reference = settings.needs_reference

    def count(self, batch: Batch) -> int:
        return len(batch.row_ids)

    def loss_sum(self, head: Head, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        if self.needs_reference and REFERENCE not in batch.columns:
            raise UserError(
                "The recipe uses tuner.DPOLoss, but never calls tuner.compute_reference.\n"
                "Add the call; `tune cp dpo .` shows where it goes."
            )
        log_probs = sequence_log_probs(head)
        lengths = head.sequence_sums(torch.ones_like(head.tokens))
        # A sequence's reward is beta times its score.
        scores = log_probs - head.column(REFERENCE) if self.needs_reference else log_probs / lengths
        if self._settings.loss == "kto":
            return kto_sums(scores, head, batch, self.beta, self._settings)

        chosen, rejected = _sides(self.beta * scores)
        margins = chosen - rejected
        named = {
            "reward_accuracy": (margins > 0).sum(),
            "reward_margin": margins.sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }
        match self._settings.loss:
            case "sigmoid":
                losses = self._smoothed_log_loss(margins)
            case "simpo":
                losses = self._smoothed_log_loss(margins - self._settings.simpo_gamma)
            case "ipo":
                losses = (_lead(scores / lengths) - 1 / (2 * self.beta)).square()
            case "orpo":
                nll = -_sides(scores)[0]
                losses = nll - self.beta * logsigmoid(_lead(_log_odds(scores)))
                named["nll_loss"] = nll.sum()
        return losses.sum(), named

    def _smoothed_log_loss(self, margins: Tensor) -> Tensor:
        return -(1 - self.label_smoothing) * logsigmoid(margins) - self.label_smoothing * logsigmoid(-margins)


def _sides(values: Tensor) -> tuple[Tensor, ...]:
    """From a value for each sequence to the chosen answers' and the rejected ones', each [pairs]."""
    return values.view(-1, 2).unbind(1)


def _lead(values: Tensor) -> Tensor:
    """Each pair's chosen value less its rejected one."""
    chosen, rejected = _sides(values)
    return chosen - rejected


def _log_odds(log_probs: Tensor) -> Tensor:
    """log(p / (1 - p))"""
    return log_probs - (-log_probs.clamp(max=_NEARLY_CERTAIN).expm1()).log()
