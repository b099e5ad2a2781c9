"""Compiles programs, recognises them, and keeps them within a process and between processes."""
