"""Planning, memory and execution."""
