"""The runtimes that answer requests, all behind one contract."""
