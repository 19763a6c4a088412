import json
import shutil

import pytest
from product import FIXTURES, Cluster, Product


@pytest.fixture
def product(tmp_path):
    product = Product(tmp_path)
    yield product
    product.close()


@pytest.fixture
def cluster(product):
    return Cluster(product)


@pytest.fixture
def ragged(product):
    """The override for a model whose responses end at all lengths."""
    model = shutil.copytree(FIXTURES / "llama", product.folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, 40))}))
    return f"model={model}"
