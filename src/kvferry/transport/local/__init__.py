"""The transport for peers on one host: it maps their memory, and copies with one kernel."""
