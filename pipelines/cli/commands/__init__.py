"""Each module here is a command, named after it, and holds it as `command`. Heavy imports go inside the function."""
