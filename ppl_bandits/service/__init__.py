"""The command line and the HTTP service. They use the public interface alone."""
