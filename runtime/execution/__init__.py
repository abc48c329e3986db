"""Runs plans: the queue, the lanes and the rows."""
