"""`anycomm.spawn`: a function on new local processes."""
