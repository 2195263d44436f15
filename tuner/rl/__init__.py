"""Reinforcement learning: prompts, sampled episodes, their rewards, and the steps that train on them."""
