"""Refuses bad models and bad inputs."""
