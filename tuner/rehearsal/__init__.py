"""Trying a job before it runs: `tune verify`, `tune plan` and `tune run --smoke`. No other layer knows of this one."""
