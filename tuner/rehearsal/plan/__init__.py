"""`tune plan`: a job's memory, from a trace on fake tensors."""
