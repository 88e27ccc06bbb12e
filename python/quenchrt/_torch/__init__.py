r"""Runs PyTorch code on engines.

module (quenchrt.compile)    backend (torch.compile), with graphs, partition and head_start
                    \         /
                     function       picks the variant for a call, or makes one
                        |
                     variant        an engine, and the watch on its weights
                        |
        capture (torch.export), then translation (torch.onnx, cached)
"""
