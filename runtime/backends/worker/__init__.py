"""Engines that are written as drivers, and so can run in this process or in a worker under another interpreter."""
