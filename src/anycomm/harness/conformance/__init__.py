"""The conformance suite behind `anycomm check`. Its rules are listed in docs/conformance.md.

A referee, which loads no backend, hands cases to the ranks over a connection of its own. So a
verdict never travels on the backend that is on trial, and outlives a rank that hangs or crashes.
"""
