"""What has been computed already: in the KV cache, parked in main memory, or on disk."""
