"""Horizon BPUs, through hbm_runtime."""
