"""A policy that serves live decisions and learns from rewards as they come."""
