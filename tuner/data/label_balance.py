"""Whether KTO's two kinds of rows weigh about the same in its loss."""

from tuner.config.schema.objectives import DPOConfig
from tuner.data.splits import Split

_EVEN_WITHIN = 1.5  # a factor. The KTO paper advises 1 to 4/3 in favour of the desirable rows


def describe_imbalance(settings: DPOConfig, training: Split) -> list[str]:
    """A sentence with the weight that would even them out, or none."""
    desirable = sum(each.weight * int(each.labels.sum()) for each in training.selections)
    undesirable = sum(each.weight * int((~each.labels).sum()) for each in training.selections)
    if not (desirable and undesirable):
        kind = "desirable" if desirable else "undesirable"
        return [f"dataset: every training row is labelled {kind}. KTO learns most from both kinds; check the labels"]
    gain, loss = settings.desirable_weight * desirable, settings.undesirable_weight * undesirable
    if not (gain and loss) or max(gain / loss, loss / gain) <= _EVEN_WITHIN:  # a weight of 0 is meant
        return []
    if gain > loss:
        heavier, lighter, ratio, weight = "desirable", "undesirable", gain / loss, gain / undesirable
    else:
        heavier, lighter, ratio, weight = "undesirable", "desirable", loss / gain, loss / desirable
    return [
        f"dataset: the {heavier} rows weigh {ratio:.1f} times as much in the loss as the {lighter} ones. "
        f"dpo.{lighter}_weight={weight:.3g} evens them out"
    ]
