"""Direct preference optimisation's loss."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import logsigmoid

from tuner.config.schema import Config
from tuner.config.schema.objectives import DPOConfig
from tuner.core.batch import Batch
from tuner.core.head import Head
from tuner.errors import UserError

REFERENCE = "reference"  # the column that holds each sequence's log-probability under the starting model


def sequence_log_probs(head: Head) -> Tensor:
    """In fp64, because a reward is the small difference of two such sums, which run into the thousands."""
    return head.sequence_sums(head.log_probs().double())


class DPOLoss:
    """The loss of direct preference optimisation, as a mean over the step's pairs.

    An answer's reward is beta times its log-probability under the model less that under the reference. The recipe
    must read its rows with `prepare_pairs`, and call `compute_reference`. The loss logs `reward_accuracy`,
    `reward_margin`, `chosen_reward` and `rejected_reward`.

    Args:
        cfg: The config, for `dpo.beta` and `dpo.label_smoothing`.
    """

    def __init__(self, cfg: Config) -> None:
        settings = cfg.dpo or DPOConfig()
        self.beta = settings.beta
        self.label_smoothing = settings.label_smoothing

    def count(self, batch: Batch) -> int:
        return len(batch.row_ids)

    def loss_sum(self, head: Head, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor]]:
        if REFERENCE not in batch.columns:
            raise UserError(
                "The recipe uses tuner.DPOLoss, but never calls tuner.compute_reference.\n"
                "Add the call; `tune cp dpo .` shows where it goes."
            )
        rewards = self.beta * (sequence_log_probs(head) - head.column(REFERENCE))
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margins = chosen - rejected
        losses = -(1 - self.label_smoothing) * logsigmoid(margins) - self.label_smoothing * logsigmoid(-margins)
        return losses.sum(), {
            "reward_accuracy": (margins > 0).sum(),
            "reward_margin": margins.sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }
