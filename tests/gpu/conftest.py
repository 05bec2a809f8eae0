"""Tests on the GPU that VLM_TEST_DEVICE names. `make test-gpu` finds one, or sets up a software one."""

import os

import pytest


@pytest.fixture(scope="session")
def device():
    assert "VLM_TEST_DEVICE" in os.environ, "Run these through `make test-gpu`"
    return os.environ["VLM_TEST_DEVICE"]
