"""Checks of this machine, its engines and its devices."""
