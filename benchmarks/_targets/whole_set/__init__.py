"""Every method of Communicator in every form, against mpi4py, on two ranks.

`points` says what is measured, `steps` turns a point into code for each side, `measure` times and
validates it on the ranks, and `summary` gives the lines to print.
"""
