"""Makes reward models and critics, as transformers saves them."""

import shutil

import torch
from product import FIXTURES
from transformers import AutoModelForSequenceClassification


def save_classifier(product, model, name="classifier", **config):
    """The fixture `model` gets a random score head, and keeps its tokenizer."""
    torch.manual_seed(0)
    folder = product.folder / name
    classifier = AutoModelForSequenceClassification.from_pretrained(
        FIXTURES / model, dtype=torch.float32, **{"num_labels": 1, **config}
    )
    torch.nn.init.normal_(classifier.score.weight, std=0.1)
    classifier.save_pretrained(folder)
    for pattern in ("tokenizer*.json", "*.jinja"):
        for path in (FIXTURES / model).glob(pattern):
            shutil.copy(path, folder)
    return folder
