"""Models that other people published, run as they are and compared with ONNX Runtime."""
