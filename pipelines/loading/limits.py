"""How large a pipeline may be. Past any of these it is refused before the work that it would cause."""

from tightrope.schemas.units import MiB

FILE_BYTES = 1 * MiB
YAML_DEPTH = 100
YAML_VALUES = 250_000  # In one file, with every alias expanded.
NODES = 10_000  # With every include expanded.
NESTING = 32  # `for_each` blocks and includes, one inside another.
