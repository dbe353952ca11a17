"""The Open Inference Protocol v2: its tensor encoding, and its gRPC service."""
