"""The libraries that run the networks: torch and onnxruntime."""
