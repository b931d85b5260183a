"""The compiled executor, through which every call runs.

`communicator` prepares a request (`collective`, `message`), `request` queues and advances it, and
`drivers` calls the backend. The runtime plugs in whatever is written in Python.
"""
