"""The library: the Communicator and what it is made of."""
