"""The only owner of bytes. Whatever Tightrope holds is reserved here first, and released here afterwards.

Start at manager.py, which is all that the rest of the runtime uses to set memory up. A pool keeps one place's books,
a claim is a running window's share of a pool, and a reservation is for what outlives a window.
"""
