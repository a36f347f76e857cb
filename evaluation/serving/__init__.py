"""The `serving` action: measure an inference server's throughput and latency."""
