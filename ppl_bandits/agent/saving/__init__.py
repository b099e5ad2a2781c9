"""An experiment as plain values and arrays, for files, copies and databases."""
