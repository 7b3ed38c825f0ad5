"""From overrides and files to a typed, frozen request."""
