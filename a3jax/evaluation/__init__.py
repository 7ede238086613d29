"""From a user's arguments to a saved, checkable report."""
