"""The job around a communicator: launchers, rendezvous and the control connection."""
