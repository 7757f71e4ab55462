import pytest

pytest.register_assert_rewrite("test.reference", "test.sides", "test.support", "test.trial")
