"""The conditions of `when` and `keep`. They are parsed into a small tree, and never run as Python."""
