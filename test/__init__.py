import pytest

pytest.register_assert_rewrite("test.reference", "test.support", "test.trial")
