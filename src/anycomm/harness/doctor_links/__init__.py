"""`anycomm doctor --links`: finds bad hosts and bad links by testing pairs of hosts.

A fault breaks every communicator that holds a rank at fault, and a library that hangs takes its
process with it. So no communicator spans the job, and no rank loads a library itself:

    survey       chooses the pairs and judges their readings; it does no I/O
    coordinator  runs the survey, on rank 0 or on a standby, and notices lost hosts
    agent        every rank's connection to the coordinator
    tester       each agent's child process, which adopts one pair at a time and measures it
"""
