"""From a model's config to its sharded stages: the steps that join `models` to `parallel`."""
