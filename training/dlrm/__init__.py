"""The `dlrm` action: train DLRM v2 on TorchRec, and measure its throughput."""
