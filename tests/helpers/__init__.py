"""What several test files share."""

import pytest

pytest.register_assert_rewrite("tests.helpers.job_folders", "tests.helpers.mixed_requests")
