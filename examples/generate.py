"""Greedy text generation with SmolLM2-135M, whose KV cache stays on the device.

pip install torch transformers onnx onnxscript
python examples/generate.py "The capital of France is"
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

import quenchrt

MODEL = "HuggingFaceTB/SmolLM2-135M"


class Step(torch.nn.Module):
    """From tokens and the past keys and values to the next token's logits and the present ones."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits[:, 0], *(x for layer in cache.layers for x in (layer.keys, layer.values))


def build(model: Any, precision: str = "fp32", device: str = "auto") -> quenchrt.Engine:
    config = model.config
    caches = range(2 * config.num_hidden_layers)
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in caches]
    dynamic = torch.export.Dim.DYNAMIC
    program: Any = torch.onnx.export(
        Step(model).eval(),
        (torch.zeros(1, 3, dtype=torch.int64), past),
        input_names=["ids", *(f"past.{i}" for i in caches)],
        output_names=["logits", *(f"present.{i}" for i in caches)],
        dynamic_shapes=({1: dynamic}, [{2: dynamic} for _ in caches]),
        optimize=False,
        verbose=False,
    )
    return quenchrt.build(program, precision, device=device, state={"present.*": "past.*"})


def generate(engine: quenchrt.Engine, ids: list[int], count: int) -> Iterator[int]:
    sequence = engine.sequence()
    for _ in range(count):
        ids = [int(sequence.run({"ids": np.array([ids])})["logits"].argmax())]
        yield ids[0]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    engine = build(transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    prompt = " ".join(sys.argv[1:]) or "The capital of France is"
    print(prompt, end="")
    for token in generate(engine, tokenizer.encode(prompt), 60):
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
