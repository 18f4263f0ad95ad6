import pytest

from robust_sb.ragged.notices import UNOWNED


@pytest.fixture(autouse=True)
def nothing_said():
    UNOWNED.said.clear()
