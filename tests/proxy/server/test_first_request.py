import numpy as np

from tests.support.models import model


def test_a_model_with_no_config_and_no_version_folder_is_served(serve, protocol):
    server = serve({"echo": model(version=None)})
    values = np.arange(6, dtype=np.int16).reshape(2, 3)
    result = server.infer("echo", protocol, IN=values)["OUT"]
    assert result.dtype == np.int16
    assert result.tolist() == values.tolist()
