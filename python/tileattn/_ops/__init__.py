"""The public functions, and their way to the compiled library."""
