from tests.recipes.conftest import contained, output  # noqa: F401
