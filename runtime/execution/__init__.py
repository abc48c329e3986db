"""Runs plans. Start at executor.py.

There are four units of work. A *task* is one item that a caller is waiting for. A *window* is the tasks that one lane
takes through the pipeline together. A *row* is the values of one task, or of one element in a loop. A *batch* is the
rows that one run of a model serves.
"""
