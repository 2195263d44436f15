"""Models that the decoder lacks, run in the modules of transformers."""
