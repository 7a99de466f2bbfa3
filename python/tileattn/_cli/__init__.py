"""The subcommands of ``tileattn``. Each has a SUMMARY, and ``configure`` for its parser."""
