from tests.recipes.conftest import contained  # noqa: F401
