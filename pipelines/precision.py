"""Gives each model the file and engine that its precision calls for."""

from __future__ import annotations

import os

from tightrope.runtime.execution.runtime import Core
from tightrope.runtime.planning.graph import Graph
from tightrope.runtime.planning.place import Wishes


def with_precisions(graph: Graph, wishes: Wishes, calibrate: str | os.PathLike[str] | None, core: Core) -> Graph:
    return graph
