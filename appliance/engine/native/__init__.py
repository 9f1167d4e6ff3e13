"""Every call into a C library."""
