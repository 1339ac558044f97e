import functools

import pytest
from support.families import CASES
from support.tiny import write_tiny


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    return functools.cache(lambda case: write_tiny(tmp_path_factory.mktemp(case), CASES[case][0], **CASES[case][1]))
