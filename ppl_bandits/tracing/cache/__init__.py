"""Keeps compiled code between processes: its keys, and its folder."""
