import pytest
from product import Cluster, Product


@pytest.fixture
def product(tmp_path):
    product = Product(tmp_path)
    yield product
    product.close()


@pytest.fixture
def cluster(product):
    return Cluster(product)
