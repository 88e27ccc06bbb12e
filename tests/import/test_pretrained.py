"""Published models with their real weights, from Hugging Face, against ONNX Runtime."""

import warnings

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import skimage.data
import timm
import torch
from PIL import Image
from tokenizers import Tokenizer

import quenchrt

CATS = range(281, 286)  # ImageNet's classes, from tabby to Egyptian.
SENTENCES = [
    "A cat sleeps on the sofa.",
    "Compilers turn programs that people can read into programs that machines can run quickly.",
    "Rain.",
    "The kitten is napping on a couch.",
]


def download(repository, name):
    try:
        return huggingface_hub.hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error}")


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """The model's path, a photograph of a cat, and ONNX Runtime's scores for it."""
    weights = download("timm/resnet18.a1_in1k", "model.safetensors")
    module = timm.create_model("resnet18.a1_in1k", checkpoint_path=weights).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(module.pretrained_cfg))
    photograph = transform(Image.fromarray(skimage.data.chelsea()))[None]
    path = tmp_path_factory.mktemp("resnet") / "resnet18.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (photograph,), path, input_names=["image"], dynamo=False)
    feeds = {"image": photograph.numpy()}
    return path, feeds, onnxruntime.InferenceSession(path).run(None, feeds)[0][0]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_resnet_sees_a_cat(resnet, device, precision, tolerance):
    path, feeds, expected = resnet
    ((scores,),) = quenchrt.build(path, precision, device=device).run(feeds).values()
    assert scores.argmax() in CATS
    assert scores.argmax() == expected.argmax()
    assert np.linalg.norm(scores - expected) <= tolerance * np.linalg.norm(expected)


def test_one_engine_embeds_sentences_of_any_batch_and_length(device):
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    engine = quenchrt.build(path, "fp32", device=device)
    session = onnxruntime.InferenceSession(path)
    for batch in SENTENCES[:1], SENTENCES, SENTENCES[2:], SENTENCES[2:3]:
        tokens = tokenizer.encode_batch(batch)
        feeds = {
            "input_ids": np.array([each.ids for each in tokens]),
            "attention_mask": np.array([each.attention_mask for each in tokens]),
            "token_type_ids": np.array([each.type_ids for each in tokens]),
        }
        (expected,) = session.run(None, feeds)
        (embeddings,) = engine.run(feeds).values()
        np.testing.assert_allclose(embeddings, expected, rtol=0, atol=1e-4, strict=True)
