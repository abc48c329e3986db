"""Host computations, and the base class for writing more."""
