"""Pipelines on Ray Data. Importing this does not import Ray."""

from tightrope.distributed.actor import PipelineActor

__all__ = ["PipelineActor"]
