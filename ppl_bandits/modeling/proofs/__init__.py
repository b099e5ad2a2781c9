"""Facts about a model's sites, each proved from its graph."""
