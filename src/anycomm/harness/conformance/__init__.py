"""The conformance suite behind `anycomm check`. Its rules are listed in docs/conformance.md.

A runner process, which loads no backend, sends cases to the ranks over a separate connection.
Results therefore never travel on the backend under test, and survive a rank that hangs or crashes.
"""
