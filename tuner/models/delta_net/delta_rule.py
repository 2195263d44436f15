"""The gated delta rule in plain torch, a chunk of tokens at a time.

Each value head has a state S, [key size, value size]. With q and k scaled to length 1, a token does:

    S = decay * S;   u = beta * (v - k @ S);   S = S + outer(k, u);   output = q @ S / sqrt(key size)

A chunk's updates u depend on each other through a triangular system, whose matrix needs no state. So only the few
products that carry S from chunk to chunk run in turn, and each of those takes one chunk of every sequence at once.
The backward pass is written out, because autograd would keep a dozen tensors as large as the values.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.core.hardware import hardware
from tuner.core.ops.matmul import library_for
from tuner.models.delta_net.segment_tree import ChunkGroup, Chunks, SegmentTree

_CHUNK_SIZE = {"cpu": 48, "cuda": 64}
_VALUES_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # of a temporary: a CPU wants it in cache, and a GPU wants few calls
_LENGTH_EPS = 1e-6
_LEAST_LOG_DECAY = -30.0  # far below fp32's precision, and far above its denormal numbers, which are slow


class DeltaInputs(NamedTuple):
    """Each key head serves as many consecutive value heads."""

    q: Tensor  # [tokens, key heads, key size], of any length
    k: Tensor
    v: Tensor  # [tokens, value heads, value size]
    log_decay: Tensor  # [tokens, value heads], in fp32
    log_beta: Tensor


def chunked_delta_rule(x: DeltaInputs, tree: SegmentTree) -> Tensor:
    """The outputs, [tokens, value heads, value size], of sequences that start from an empty state."""
    return _DeltaRule.apply(_chunks_of(tree, x.v), *x)


def continue_delta_rule(x: DeltaInputs, tree: SegmentTree, initial: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and each segment's final state, from the tree's `initial` states. It has no gradient."""
    chunks = _chunks_of(tree, x.v)
    with library_for(x.v, initial):
        output, states, _ = _forward(x, chunks, initial, keep=False)
    return output, states[chunks.final_states]


def delta_rule_step(x: DeltaInputs, states: Tensor, advances: Tensor | None = None) -> Tensor:
    """One token for each of `states`, [tokens, value heads, key size, value size], which it changes in place.

    With `advances`, [tokens], only the states for which that is true change.
    """
    q, k = (_unit(each.float())[0].repeat_interleave(x.v.shape[1] // x.k.shape[1], 1) for each in (x.q, x.k))
    decay = x.log_decay.exp()[..., None, None]
    read_by_q, read_by_k = (torch.stack([q, k], dim=2) @ states * decay).unbind(2)
    update = x.log_beta.exp()[..., None] * (x.v - read_by_k)
    output = read_by_q + (q * k).sum(-1, keepdim=True) * update
    if advances is not None:
        decay, update = decay.where(advances[:, None, None, None], 1), update.where(advances[:, None, None], 0)
    states.mul_(decay).addcmul_(k[..., None], update[..., None, :])
    return (output * q.shape[-1] ** -0.5).to(x.v.dtype)


def _chunks_of(tree: SegmentTree, v: Tensor) -> Chunks:
    kind = hardware().kind(v.device)
    size = _CHUNK_SIZE[kind]
    return tree.chunks(size, max(1, _VALUES_AT_ONCE[kind] // (size * v.shape[1] * v.shape[2])))


def _unit(x: Tensor, length: float = 1.0) -> tuple[Tensor, Tensor]:
    """`x` with rows of that length, and the factor that gave it."""
    factor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(_LENGTH_EPS).rsqrt_().mul_(length)
    return x * factor, factor


class _Group:
    """What both passes need of some chunks, in fp32. Each tensor is [chunks x value heads, chunk size, ...]."""

    def __init__(self, group: ChunkGroup, q: Tensor, k: Tensor, log_decay: Tensor, log_beta: Tensor) -> None:
        self.group, self.heads = group, log_decay.shape[1]
        self.q, self.q_factor = _unit(self.gather(q), q.shape[2] ** -0.5)
        self.k, self.k_factor = _unit(self.gather(k))
        # Padding neither decays the state nor writes to it.
        self.beta = self.gather(log_beta[..., None].float(), padding=-torch.inf).exp_()
        # In fp64, since a weak decay after a strong one is the difference of two large sums.
        total = self.gather(log_decay[..., None], padding=0.0).cumsum(1, dtype=torch.float64)
        self.decay = (total - total.mT).float().clamp_(_LEAST_LOG_DECAY, 0).exp_().tril_()  # from column to row
        self.from_start = total.float().clamp_(min=_LEAST_LOG_DECAY).exp_()
        self.to_end = self.decay[:, -1, :, None]
        self.across = self.from_start[:, -1:]
        self.attention = (self.q @ self.k.mT).mul_(self.decay)
        self.overlap = self.k @ self.k.mT
        self.k_from_start, self.k_to_end = self.k * self.from_start, self.k * self.to_end

    def gather(self, x: Tensor, padding: float | None = None) -> Tensor:
        """From [tokens, heads, size], where heads may be key heads."""
        tokens = self.group.tokens
        rows = x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
        if padding is not None:
            rows.masked_fill_(self.group.is_padding[..., None, None], padding)
        by_head = rows.transpose(1, 2)[:, :, None].expand(-1, -1, self.heads // x.shape[1], -1, -1)
        return by_head.to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(0, 2)

    def scatter(self, chunked: Tensor, x: Tensor) -> None:
        """Into `x`, [tokens + 1, heads, size], whose last row takes the padding. A key head sums its value heads."""
        by_head = chunked.unflatten(0, (-1, x.shape[1], self.heads // x.shape[1]))
        by_head = by_head.sum(2) if by_head.shape[2] > 1 else by_head[:, :, 0]
        x[self.group.tokens.masked_fill(self.group.is_padding, -1)] = by_head.transpose(1, 2).to(x.dtype)

    def waves(self) -> list[tuple[slice, Tensor]]:
        """For each wave, its rows of the group's tensors, and the numbers of the states that it starts from."""
        waves = self.group.waves if hardware().is_real else self.group.waves[:1]  # a plan's trace wants only sizes
        return [(slice(w.start * self.heads, w.stop * self.heads), self.group.sources[w]) for w in waves]


def _forward(x: DeltaInputs, chunks: Chunks, initial: Tensor, keep: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The outputs, all states, and with `keep`, each group's updates and the inverse of its triangular system."""
    output, kept = _with_spare_row(x.v), []
    states = initial.new_empty(len(initial) + chunks.total, *initial.shape[1:])
    states[: len(initial)] = initial
    for group in chunks.groups:
        g = _Group(group, x.q, x.k, x.log_decay, x.log_beta)
        # Decay only rescales the system's rows and columns, so it can be applied after the inversion.
        system = g.overlap.mul_(g.beta)
        identity = torch.eye(system.shape[1], dtype=system.dtype, device=system.device).expand_as(system)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True).contiguous()
        solver = inverse.mul_(g.decay) * g.beta.mT

        errors = g.gather(x.v)  # the values, less what the chunk's first state predicts of them
        updates = torch.empty_like(errors)
        ends = states[len(initial) :][group.chunks].flatten(0, 1)
        starts = torch.empty_like(ends)
        for rows, sources in g.waves():
            torch.index_select(states, 0, sources, out=starts[rows].unflatten(0, (-1, g.heads)))
            errors[rows].baddbmm_(g.k_from_start[rows], starts[rows], alpha=-1)
            torch.bmm(solver[rows], errors[rows], out=updates[rows])
            torch.mul(starts[rows], g.across[rows], out=ends[rows]).baddbmm_(g.k_to_end[rows].mT, updates[rows])
        g.scatter((g.q @ starts).mul_(g.from_start).baddbmm_(g.attention, updates), output)
        if keep:
            kept += [updates.to(x.v.dtype), inverse.to(x.v.dtype)]
    return output[:-1], states, kept


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: Chunks, *inputs: Tensor) -> Tensor:
        x = DeltaInputs(*inputs)
        empty = x.v.new_zeros(1, x.v.shape[1], x.k.shape[2], x.v.shape[2], dtype=torch.float32)
        with library_for(x.v, empty):
            output, states, kept = _forward(x, chunks, empty, keep=any(ctx.needs_input_grad))
        ctx.chunks = chunks
        ctx.save_for_backward(x.q, x.k, x.log_decay, x.log_beta, states.to(x.v.dtype), *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, log_decay, log_beta, states, *kept = ctx.saved_tensors
        grads = [_with_spare_row(each) for each in (q, k, grad, log_decay[..., None], log_beta[..., None])]
        d_states = torch.zeros_like(states, dtype=torch.float32)
        for group, updates, inverse in reversed(list(zip(ctx.chunks.groups, kept[::2], kept[1::2], strict=True))):
            starts = states.index_select(0, group.sources).flatten(0, 1).float()
            with library_for(grad, states):
                g = _Group(group, q, k, log_decay, log_beta)
                chunked = _backward(g, g.gather(grad, padding=0.0), updates.float(), inverse.float(), starts, d_states)
            for each, whole in zip(chunked, grads, strict=True):
                g.scatter(each, whole)
        d_q, d_k, d_v, d_log_decay, d_log_beta = (each[:-1] for each in grads)
        return None, d_q, d_k, d_v, d_log_decay[..., 0], d_log_beta[..., 0]


def _backward(
    g: _Group, d_output: Tensor, updates: Tensor, inverse: Tensor, starts: Tensor, d_states: Tensor
) -> DeltaInputs:
    """The gradients of a group's inputs, by chunk. It adds those of the states that it starts from to `d_states`."""
    d_ends = d_states[1:][g.group.chunks].flatten(0, 1)
    d_updates = g.attention.mT @ d_output
    d_output_from_start = d_output * g.from_start
    d_starts = g.q.mT @ d_output_from_start
    d_v = torch.empty_like(d_updates)
    solver = inverse * g.beta.mT
    for rows, sources in reversed(g.waves()):
        d_updates[rows].baddbmm_(g.k_to_end[rows], d_ends[rows])
        torch.bmm(solver[rows].mT, d_updates[rows], out=d_v[rows])
        d_starts[rows].addcmul_(d_ends[rows], g.across[rows]).baddbmm_(g.k_from_start[rows].mT, d_v[rows], alpha=-1)
        d_states.index_add_(0, sources, d_starts[rows].unflatten(0, (-1, g.heads)))
    d_log_beta = _dot(inverse.mT @ d_updates, updates)

    # Through the states.
    d_q = d_output_from_start @ starts.mT
    d_k_read = (d_v @ starts.mT).mul_(-g.from_start)
    d_k_written = (updates @ d_ends.mT).mul_(g.to_end)
    d_attention = d_output @ updates.mT
    d_overlap = (d_v @ updates.mT).mul_(g.decay).tril_(-1).neg_()

    # A token's decay scales whatever passes from before it to itself or a later token. Summing just those terms
    # avoids the differences of large sums, whose rounding would swamp the small gradient of a strong decay.
    passing = (d_attention * g.attention).addcmul_(d_overlap, g.overlap)
    to_later = (_dot(d_q, g.q) + _dot(d_k_read, g.k)).flip(1).cumsum(1).flip(1)
    from_earlier = passing.cumsum(2).tril_(-1).sum(1)[..., None] + _dot(d_k_written, g.k).cumsum(1)
    d_log_decay = to_later + _dot(starts.flatten(1), d_ends.flatten(1))[:, None] * g.across
    d_log_decay[:, 1:] += from_earlier[:, :-1]

    # Within the chunk, and then through the scaling to a fixed length.
    d_attention.mul_(g.decay)
    d_q.baddbmm_(d_attention, g.k)
    d_k = d_k_read.add_(d_k_written).baddbmm_(d_attention.mT, g.q).baddbmm_(d_overlap + d_overlap.mT, g.k)
    d_q.addcmul_(g.q, _dot(d_q, g.q), value=-g.q.shape[2]).mul_(g.q_factor)
    d_k.addcmul_(g.k, _dot(d_k, g.k), value=-1).mul_(g.k_factor)
    return DeltaInputs(d_q, d_k, d_v, d_log_decay, d_log_beta)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _with_spare_row(like: Tensor) -> Tensor:
    return like.new_empty(len(like) + 1, *like.shape[1:])
