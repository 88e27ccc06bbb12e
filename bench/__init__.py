"""Benchmarks of Quench beside PyTorch. Run `python -m bench --help`."""
