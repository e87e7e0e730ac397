"""Back ends and the problems that they solve. Nothing here knows about autograd."""
