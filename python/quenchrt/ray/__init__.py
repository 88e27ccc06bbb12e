"""Quench on Ray: serving with Ray Serve, and batch jobs with Ray Data.

ray.init()
serve.run(open_inference({"resnet": deployment("resnet.plan", max_batch_size=32)}))
dataset.map_batches(predictor("resnet.plan"), batch_size=32, num_gpus=1)
"""

try:
    import ray.serve  # noqa: F401
except ImportError as error:
    raise ImportError("quenchrt.ray needs Ray. Run: pip install 'quenchrt[ray]'") from error

from ._data import predictor
from ._http import open_inference
from ._replica import deployment

__all__ = ["deployment", "open_inference", "predictor"]
