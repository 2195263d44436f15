"""From the user's files to the micro-batches of each step."""

from tuner.data.preparation import Data, prepare_data, prepare_pairs
from tuner.data.sampler import Sampler

__all__ = ["Data", "Sampler", "prepare_data", "prepare_pairs"]
