"""Rewards, the ends of windows and past data become what the store holds for learning."""
