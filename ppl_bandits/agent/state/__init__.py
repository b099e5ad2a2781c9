"""The values that an agent is made of: its options, arms, rows, records and snapshots."""
