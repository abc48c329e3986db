"""The places that a job writes its results to."""
