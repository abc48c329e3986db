"""Reading recordings, and what the ops on sound and speech share."""
