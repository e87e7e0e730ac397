"""One suite for every back end, through the public API."""
