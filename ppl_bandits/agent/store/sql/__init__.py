"""An experiment in a database, which any number of processes share."""
