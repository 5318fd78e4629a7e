"""What every other layer stands on: settings, mounts, errors and the state that processes share."""
