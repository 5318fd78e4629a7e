"""The `steadyfs` command."""
