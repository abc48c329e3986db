"""Jobs over many inputs: sources of items, sinks for their results, resuming, and running on Ray."""
