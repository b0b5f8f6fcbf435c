"""The `gump` command: parse, call, display."""
