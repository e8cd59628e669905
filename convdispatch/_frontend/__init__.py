"""From a call's arguments to a `Problem`, and from there to its result."""
