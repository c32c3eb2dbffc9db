"""The entry points that weight a data frame."""
