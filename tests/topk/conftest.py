import pytest

from cuops.cuda.tuning import topk as tuning


@pytest.fixture
def saturated_gpu(override_tuning):
    """Plans as if a few rows were enough to fill the GPU."""
    override_tuning(
        tuning, TARGET_THREADS_PER_MULTIPROCESSOR=0, MIN_UNSUMMARIZED_ROWS_PER_MULTIPROCESSOR=0
    )
