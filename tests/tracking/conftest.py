from tests.submitting.conftest import laptop, light_job

__all__ = ["laptop", "light_job"]
