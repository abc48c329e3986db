"""Cuts, optimises, quantises and measures models, and keeps the results in the cache."""
