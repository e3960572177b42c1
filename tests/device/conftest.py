from tests.device.fixtures import device, host_solves, to_device  # noqa: F401
