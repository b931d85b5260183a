"""Launchers: reading what one has told this process, and being one."""
