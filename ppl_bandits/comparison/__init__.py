"""Measures how far an approximate posterior is from the exact one."""
