from convdispatch.conformance.testing import BackendSuite


class TestShift(BackendSuite):
    backend = "shift"
