"""The calculus, written once for all back ends."""
