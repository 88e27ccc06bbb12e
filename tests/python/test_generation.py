"""examples/generate.py, on the published model."""

from concurrent.futures import ThreadPoolExecutor

import pytest

PROMPTS = [
    "The capital of France is",
    "Once",
    "def fibonacci(n):",
    "Water boils at",
    "In 1969, the first people to walk on the Moon were",
    "A recipe for bread needs",
    "Dear Sir or Madam,",
    "The three primary colours are",
]
TOKENS = 20


@pytest.mark.pretrained
def test_eight_interleaved_sequences_give_pytorchs_greedy_text():
    import torch
    import transformers

    from examples import generate

    tokenizer = transformers.AutoTokenizer.from_pretrained(generate.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype=torch.float32)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    engine = generate.build(model, device="cpu")

    writers = [generate.generate(engine, ids, TOKENS) for ids in prompts]
    with ThreadPoolExecutor(4) as pool:
        rounds = [list(pool.map(next, writers)) for _ in range(TOKENS)]

    for ids, actual in zip(prompts, zip(*rounds, strict=True), strict=True):
        greedy = model.generate(
            torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False, eos_token_id=None
        )
        assert tokenizer.decode(actual) == tokenizer.decode(greedy[0, len(ids) :])
