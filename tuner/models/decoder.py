"""The one decoder, under Hugging Face's module names. Hidden states are [tokens, hidden size] throughout."""

import copy
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from tuner.core.architecture import Architecture
from tuner.core.head import Head
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Embedding, Projection, apply_projection, project_together
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.stage import Stage
from tuner.models.attention import Attention
from tuner.models.norm import RMSNorm

M = TypeVar("M", bound=nn.Module)


def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    match activation:
        case "silu" | "swish":
            return nn.functional.silu(gate) * up
        case "relu":
            return gate.relu() * up
    return nn.functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up


class MLP(nn.Module):
    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.gate_proj = Projection(a.hidden_size, a.intermediate_size, style="colwise", bias=a.mlp_bias)
        self.up_proj = Projection(a.hidden_size, a.intermediate_size, style="colwise", bias=a.mlp_bias)
        self.down_proj = Projection(a.intermediate_size, a.hidden_size, style="rowwise", bias=a.mlp_bias)
        self.activation = a.activation
        self.gated = Kernel(_gated, varying=2)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        gate, up = project_together(x, inputs, self.gate_proj, self.up_proj)
        return apply_projection(self.down_proj, self.gated(gate, up, self.activation), inputs)


class Block(nn.Module):
    """A token mixer and a feed-forward, each behind a norm."""

    def __init__(self, a: Architecture, layer: int) -> None:
        super().__init__()
        self.self_attn = Attention(a, a.window(layer))
        self.mlp = MLP(a)
        self.input_layernorm = RMSNorm(a.hidden_size, a)
        self.post_attention_layernorm = RMSNorm(a.hidden_size, a)
        self.output_norms = a.output_norms
        if a.output_norms:
            self.pre_feedforward_layernorm = RMSNorm(a.hidden_size, a)
            self.post_feedforward_layernorm = RMSNorm(a.hidden_size, a)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        mixed = self.self_attn(self.input_layernorm(x), inputs)
        if self.output_norms:  # Hugging Face gives post_attention_layernorm another place in these models
            x = x + self.post_attention_layernorm(mixed)
            return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x), inputs))
        x = x + mixed
        return x + self.mlp(self.post_attention_layernorm(x), inputs)


class Body(nn.Module):
    """Only holds modules: the Decoder calls them, because a stage may lack any of them."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.embed_tokens = Embedding(a.vocab_size, a.hidden_size)
        self.layers = nn.ModuleList(Block(a, layer) for layer in range(a.layers))
        self.norm = RMSNorm(a.hidden_size, a)


class Decoder(Stage):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.hidden_size = architecture.hidden_size
        self.embedding_scale = architecture.embedding_scale
        self.model = Body(architecture)
        self.lm_head = OutputLayer(architecture.hidden_size, architecture.vocab_size, cap=architecture.logit_cap)
        if architecture.tied_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, hidden: Tensor | None, inputs: ModelInputs) -> Tensor:
        x = self._embed(inputs.tokens) if hidden is None else hidden
        for block in self.model.layers:
            x = block(x, inputs)
        return inputs.score(Head(self.lm_head, self.model.norm(x), inputs)) if self.is_last else x

    def _embed(self, tokens: Tensor) -> Tensor:
        x = self.model.embed_tokens(tokens)
        # The scale is rounded to the weights' type first, as it was when these models were trained.
        return x if self.embedding_scale == 1 else x * torch.tensor(self.embedding_scale, dtype=x.dtype)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def head_cost(self) -> int:
        return self.lm_head.weight.numel()

    def part(self, index: int, count: int, blocks: range) -> Stage:
        stage = _with_own_children(self)
        stage._index, stage._count = index, count
        stage.model = _with_own_children(self.model)
        stage.model.layers = nn.ModuleList()
        for number in blocks:
            stage.model.layers.add_module(str(number), self.model.layers[number])
        if not stage.is_first:
            del stage.model.embed_tokens
        if not stage.is_last:
            del stage.model.norm, stage.lm_head
        return stage


def _with_own_children(module: M) -> M:
    twin = copy.copy(module)
    vars(twin).update({name: copy.copy(value) for name, value in vars(module).items() if isinstance(value, dict | set)})
    return twin
