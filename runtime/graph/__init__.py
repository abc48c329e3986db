"""Steps and plans as frozen data."""
