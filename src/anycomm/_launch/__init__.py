"""Detects the launcher that started this process, and launches local ranks."""
