"""Top-k and top-p, which sampling and the loss on its samples must apply alike."""

from torch import Tensor


def kept_tokens(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor | None:
    """Which of the logits, [rows, vocabulary], pass top-k and then top-p. None if neither leaves any out.

    Equal logits, which are common in bf16, are all kept or all left out.
    """
    count = min(top_k or logits.shape[1], logits.shape[1])
    if count == logits.shape[1] and (top_p or 1) == 1:
        return None
    likeliest = logits.topk(count).values
    if top_p is None or top_p == 1:
        return logits >= likeliest[:, -1:]
    probabilities = likeliest.softmax(-1)
    # Counted from the end, so that a row of NaN has an index too.
    left_out = (probabilities.cumsum(-1) - probabilities >= top_p).sum(-1, keepdim=True)
    return logits >= likeliest.gather(1, count - 1 - left_out)
