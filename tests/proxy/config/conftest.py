import pytest

from stubd.base.errors import ServingError
from stubd.config.checks import check_config
from stubd.config.defaults import fill_defaults
from stubd.config.reading import read_config


@pytest.fixture
def folder(tmp_path):
    """The folder of a model named `m`."""
    (tmp_path / "m").mkdir()
    return tmp_path / "m"


@pytest.fixture
def load(folder):
    """Save a config, then read, complete and check it as a load does."""

    def load(text, gpu_count=0):
        (folder / "config.pbtxt").write_bytes(text if isinstance(text, bytes) else text.encode())
        config = read_config(folder)
        fill_defaults(config, "m", gpu_count)
        check_config(config, folder)
        return config

    return load


@pytest.fixture
def refusal(load, folder):
    """Return why a config does not load, with paths cut to the file's name."""

    def refusal(text):
        with pytest.raises(ServingError) as caught:
            load(text)
        return caught.value.message.replace(f"{folder}/", "")

    return refusal
