"""Gated DeltaNet, the recurrent token mixer of Qwen3.5."""
