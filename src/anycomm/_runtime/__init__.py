"""A communicator's life: start-up, health, monitoring and shutdown."""
